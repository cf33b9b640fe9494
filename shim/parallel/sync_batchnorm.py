"""Batch norm over the joined batch of all ranks."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from shim.core import alarms
from shim.torch_private.parallel import BatchNormBase, CudaSyncBatchNorm


class SyncBatchNorm(BatchNormBase):
    """Batch norm whose training statistics cover every rank of `process_group`, on any device.

    Statistics are computed in float32 or wider, and the output has the input's dtype. Ranks may hold batches
    of different sizes. In evaluation, or without a process group, this is ordinary batch norm.

    Args:
        channel_last: the channels are the input's last dimension, not its second.
        fuse_relu: apply a ReLU to the result, after adding the `z` given to `forward`.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group = process_group
        self.channel_last = channel_last
        self.fuse_relu = fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        channels = -1 if self.channel_last else 1
        if input.dim() < 2 or input.shape[channels] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm(channel_last={self.channel_last}) expects a batch with {self.num_features} channels "
                f"in dimension {channels}, not shape {tuple(input.shape)}."
            )
        output = self._normalize(input.movedim(-1, 1)).movedim(1, -1) if self.channel_last else self._normalize(input)
        if z is not None:
            output = output + z
        return output.relu() if self.fuse_relu else output

    def _normalize(self, input: Tensor) -> Tensor:
        dtype = torch.promote_types(input.dtype, torch.float32)
        weight, bias = (None if tensor is None else tensor.to(dtype) for tensor in (self.weight, self.bias))
        running = self.running_mean, self.running_var
        if running[0] is None or running[1] is None or (self.training and not self.track_running_stats):
            # Torch's CUDA kernels take the statistics' dtype from these, and fail on half input without them.
            mean, var = (input.new_ones(self.num_features, dtype=dtype) for _ in range(2))
            return self._by_batch(input, weight, bias, mean, var, 0.0)
        mean, var = running[0].to(dtype), running[1].to(dtype)
        if not self.training:
            return F.batch_norm(input, mean, var, weight, bias, False, 0.0, self.eps)
        output = self._by_batch(input, weight, bias, mean, var, self._count_batch())
        if mean is not running[0]:
            running[0].copy_(mean)
            running[1].copy_(var)
        return output

    def _count_batch(self) -> float:
        """Count this batch and give its weight in the running statistics."""
        batches = 1 if self.num_batches_tracked is None else self.num_batches_tracked.add_(1)
        return 1 / float(batches) if self.momentum is None else self.momentum

    def _by_batch(
        self, input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, momentum: float
    ) -> Tensor:
        ranks = dist.get_world_size(self.process_group) if self.training and dist.is_initialized() else 1
        if ranks == 1:
            return F.batch_norm(input, mean, var, weight, bias, True, momentum, self.eps)
        # Torch's kernel rounds partial sums to the input's dtype, which in bfloat16 spoils the parameters' gradients.
        native = input.is_cuda and input.dtype != torch.bfloat16
        function: Any = CudaSyncBatchNorm if native else _PortableSyncBatchNorm
        group = self.process_group or dist.group.WORLD
        return function.apply(input, weight, bias, mean, var, self.eps, momentum, group, ranks)


def _by_channel(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Channels last, so that per-channel vectors broadcast."""
    return tensor.movedim(1, -1).to(dtype)


def _channel_sums(tensor: Tensor) -> Tensor:
    return tensor.sum(tuple(range(tensor.dim() - 1)))


class _PortableSyncBatchNorm(torch.autograd.Function):
    """Torch's function of the same arguments has kernels for GPUs only."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor,
        running_var: Tensor,
        eps: float,
        momentum: float,
        group: dist.ProcessGroup,
        ranks: int,
    ) -> Tensor:
        x = _by_channel(input, running_mean.dtype)
        count = x.numel() // x.shape[-1]
        mean = _channel_sums(x) / max(count, 1)
        ours = torch.stack([torch.full_like(mean, count), mean, _channel_sums((x - mean).square())])
        gathered = [torch.empty_like(ours) for _ in range(ranks)]
        dist.all_gather(gathered, ours, group)

        # Merging squared deviations, not raw squares, keeps the variance accurate beside a large mean.
        counts, means, deviations = torch.stack(gathered, dim=1)
        total = counts.sum(0)
        if total[0] < 2:
            raise ValueError("SyncBatchNorm needs more than one value per channel in training, over all ranks.")
        mean = (counts * means).sum(0) / total
        var = (deviations + counts * (means - mean).square()).sum(0) / total
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(var * total / (total - 1), momentum)

        ctx.save_for_backward(input, weight, mean, (var + eps).rsqrt(), total)
        ctx.group = group
        return F.batch_norm(input, mean, var, weight, bias, False, 0.0, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_std, total = ctx.saved_tensors
        normalized = (_by_channel(input, mean.dtype) - mean) * inverse_std
        grad = _by_channel(grad_output, mean.dtype)
        grad_weight, grad_bias = _channel_sums(grad * normalized), _channel_sums(grad)  # local: DDP reduces them
        grad_input = None
        if ctx.needs_input_grad[0]:
            shared = torch.stack([grad_weight, grad_bias]) / total
            dist.all_reduce(shared, group=ctx.group)
            gain = inverse_std if weight is None else inverse_std * weight
            grad_input = ((grad - normalized * shared[0] - shared[1]) * gain).movedim(-1, 1).to(input.dtype)
        grads = (grad_input, grad_weight, grad_bias, *[None] * 6)
        return tuple(grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad, strict=True))


def convert_syncbn_model(
    module: nn.Module, process_group: dist.ProcessGroup | None = None, channel_last: bool = False
) -> nn.Module:
    """Replace every batch norm in `module` by a SyncBatchNorm that holds the same parameters and buffers."""
    for name, part in module.named_modules():
        _check_convertible(repr(name) if name else "The module", part)
    return _convert(module, process_group, channel_last)


def _check_convertible(name: str, module: nn.Module) -> None:
    if not isinstance(module, BatchNormBase):
        return
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and not module.num_features:
        raise ValueError(f"{name} is a lazy batch norm, which has no size yet. Run one forward pass before converting.")
    if type(module).forward not in (BatchNormBase.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward):
        alarms.warn(
            f"{name} ({type(module).__name__}) has a forward of its own, which convert_syncbn_model drops, as "
            "Apex's did. To keep it, derive that class from SyncBatchNorm, and leave it out of the conversion."
        )


def _convert(module: nn.Module, process_group: dist.ProcessGroup | None, channel_last: bool) -> nn.Module:
    converted = module
    if isinstance(module, BatchNormBase):
        settings = module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats
        fuse_relu = isinstance(module, SyncBatchNorm) and module.fuse_relu
        converted = SyncBatchNorm(*settings, process_group, channel_last, fuse_relu).train(module.training)
        for name in "weight", "bias", "running_mean", "running_var", "num_batches_tracked":
            setattr(converted, name, getattr(module, name))
    # Unlike named_children, this lists a child once for each of its names.
    for name, child in list(module.named_modules(remove_duplicate=False)):
        if name and "." not in name:
            converted.add_module(name, _convert(child, process_group, channel_last))
    return converted


def create_syncbn_process_group(group_size: int) -> dist.ProcessGroup | None:
    """Split the ranks into runs of `group_size` and give this rank's group. Every rank must call it.

    0 gives None, which stands for all ranks.
    """
    if group_size == 0:
        return None
    ranks = dist.get_world_size()
    if group_size < 0 or ranks % group_size:
        raise ValueError(f"group_size must be 0 or divide the number of ranks, {ranks}, but is {group_size}.")
    return dist.new_subgroups(group_size)[0]
