"""Batch norm over the joined batch of all ranks."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shim.torch_private.parallel import BatchNormBase, CudaSyncBatchNorm


class SyncBatchNorm(BatchNormBase):
    """Batch norm whose training statistics cover every rank of `process_group`, on any device.

    Statistics are computed in float32 or wider, and the output has the input's dtype. Ranks may hold batches
    of different sizes. In evaluation, or without a process group, this is ordinary batch norm.

    Args:
        num_features: the number of channels.
        eps: added to the variance.
        momentum: each batch's weight in the running statistics. None gives all batches the same.
        affine: learn a weight and a bias for each channel.
        track_running_stats: keep running statistics for evaluation.
        process_group: the ranks that share statistics. By default, all.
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
        mean, var, weight, bias = self.running_mean, self.running_var, self.weight, self.bias
        if mean is None or var is None or (self.training and not self.track_running_stats):
            return self.normalize_by_batch(input, None, None, weight, bias, 0.0, self.eps)
        if self.training:
            return self.normalize_by_batch(input, mean, var, weight, bias, self._count_batch(), self.eps)
        mean, var, weight, bias = _widened(input, mean, var, weight, bias)
        return F.batch_norm(input, mean, var, weight, bias, training=False, eps=self.eps)

    def _count_batch(self) -> float:
        """Count this batch and give its weight in the running statistics."""
        batches = 1 if self.num_batches_tracked is None else self.num_batches_tracked.add_(1)
        return 1 / float(batches) if self.momentum is None else self.momentum

    def normalize_by_batch(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """`F.batch_norm` with `training=True`, over all ranks while this layer is in training."""
        if running_mean is None or running_var is None:
            # Torch's CUDA kernels take the statistics' dtype from these, and fail on half input without them.
            running_mean, running_var = input.new_ones(input.shape[1]), input.new_ones(input.shape[1])
        mean, var, weight, bias = _widened(input, running_mean, running_var, weight, bias)
        ranks = ranks_in_training(self)
        if ranks == 1:
            output = F.batch_norm(input, mean, var, weight, bias, True, momentum, eps)
        else:
            # Torch's kernel rounds partial sums to the input's dtype, which in bfloat16 spoils the weight's gradient.
            native = input.is_cuda and input.dtype != torch.bfloat16
            function: Any = CudaSyncBatchNorm if native else _PortableSyncBatchNorm
            group = self.process_group or dist.group.WORLD
            output = function.apply(input, weight, bias, mean, var, eps, momentum, group, ranks)
        if mean is not running_mean:
            running_mean.copy_(mean)
            running_var.copy_(var)
        return output


def ranks_in_training(layer: SyncBatchNorm) -> int:
    """How many ranks share this layer's statistics right now."""
    return dist.get_world_size(layer.process_group) if layer.training and dist.is_initialized() else 1


def _widened(input: Tensor, *tensors: Tensor | None) -> list[Any]:
    dtype = torch.promote_types(input.dtype, torch.float32)
    return [None if tensor is None else tensor.to(dtype) for tensor in tensors]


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


def create_syncbn_process_group(group_size: int) -> dist.ProcessGroup | None:
    """Split the ranks into runs of `group_size` and give this rank's group. Every rank must call it.

    Args:
        group_size: a divisor of the number of ranks. 0 gives None, which stands for all ranks.
    """
    if group_size == 0:
        return None
    ranks = dist.get_world_size()
    if group_size < 0 or ranks % group_size:
        raise ValueError(f"group_size must be 0 or divide the number of ranks, {ranks}, but is {group_size}.")
    return dist.new_subgroups(group_size)[0]
