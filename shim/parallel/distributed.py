"""Apex's DistributedDataParallel and its manual relatives."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shim.apex_C import flatten, unflatten
from shim.core import session
from shim.core.grads.stash import Phase
from shim.core.loop import upkeep
from shim.core.replicas import ddp as ranks
from shim.parallel.trigger import Trigger


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Torch's DDP with Apex's arguments and habits.

    Parameters are broadcast from rank 0 once, buffers never. Every backward that reaches a parameter is
    all-reduced, unless that is switched off while it runs. Any parameter may go unused on any rank.

    Args:
        message_size: elements per bucket.
        delay_allreduce: reduce after the backward instead of during it. `shared_param` is its old name.
        allreduce_always_fp32: add half gradients up in float32.
        gradient_average: divide the sum by the number of ranks.
        gradient_predivide_factor: divide by this before adding up, and by the rest of the average afterwards.
            `gradient_average_split_factor` is its old name.

    The other arguments tuned Apex's own reducer and have no effect.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10000000,
        delay_allreduce: bool = False,
        shared_param: bool | None = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: float | None = None,
        prof: bool = False,
    ) -> None:
        if gradient_average_split_factor is not None:
            gradient_predivide_factor = gradient_average_split_factor
        for name, value in ("message_size", message_size), ("gradient_predivide_factor", gradient_predivide_factor):
            if not 0 < value < float("inf"):
                raise ValueError(f"{name} must be a positive number, not {value!r}.")
        element_size = min((parameter.element_size() for parameter in module.parameters()), default=4)
        bucket_cap_mb: Any = message_size * element_size / 2**20
        with _something_to_train(module):
            with warnings.catch_warnings():  # its successor in torch 2.13 still broadcasts buffers once
                warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
                super().__init__(module, broadcast_buffers=False, bucket_cap_mb=bucket_cap_mb)
            self.message_size = message_size
            self.delay_allreduce = bool(delay_allreduce or shared_param)
            self.allreduce_always_fp32 = allreduce_always_fp32
            self.gradient_average = gradient_average
            self.gradient_predivide_factor = gradient_predivide_factor
            self._attach()

    def _attach(self) -> None:
        self._trigger = Trigger(self, overlap=not self.delay_allreduce)
        if self.allreduce_always_fp32 or not self.gradient_average or self.gradient_predivide_factor != 1:
            before = self.gradient_predivide_factor
            after = dist.get_world_size() / before if self.gradient_average else 1.0
            self.register_comm_hook(_Sum(self.allreduce_always_fp32, before, after), _sum_bucket)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_trigger"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with _something_to_train(state["_modules"]["module"]):
            super().__setstate__(state)
            self._attach()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and self._trigger.is_outdated():
            with _trainable(self._trigger.retire()):  # those that are frozen now may still hold gradients
                self.__setstate__(self.__getstate__())  # builds a new reducer
        output = self.module(*inputs, **kwargs)
        self._trigger.watch(_leaves(output))
        return output

    def join_hook(self, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("join() is not supported here. Give all ranks the same number of batches.")

    def enable_allreduce(self) -> None:
        self.require_backward_grad_sync = True

    def disable_allreduce(self) -> None:
        """Keep gradients local. The first backward after `enable_allreduce` reduces all that has accumulated."""
        self.require_backward_grad_sync = False


def _something_to_train(module: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Torch refuses a wholly frozen module, such as a teacher, which scripts wrap for the broadcast."""
    floats = [parameter for parameter in module.parameters() if parameter.is_floating_point()]
    return _trainable([] if any(parameter.requires_grad for parameter in floats) else floats[:1])


@contextlib.contextmanager
def _trainable(parameters: Iterable[Tensor]) -> Iterator[None]:
    lent = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in lent:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in lent:
            parameter.requires_grad_(False)


def _leaves(value: object) -> list[object]:
    if isinstance(value, Mapping):
        value = list(value.values())
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True)
class _Sum:
    in_float32: bool
    divisor_before: float
    divisor_after: float


def _sum_bucket(rule: _Sum, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    gradients = bucket.buffer()
    dtype = torch.promote_types(gradients.dtype, torch.float32) if rule.in_float32 else gradients.dtype
    work = dist.all_reduce(gradients.to(dtype).div_(rule.divisor_before), async_op=True)
    return work.get_future().then(lambda summed: gradients.copy_(summed.value()[0].div_(rule.divisor_after)))


@torch.no_grad()
def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """Apply a collective in place, with one call per dtype. `torch.distributed.all_reduce` gives the average."""
    buckets = defaultdict(list)
    for tensor in tensors:
        buckets[tensor.device, tensor.dtype].append(tensor)
    for bucket in buckets.values():
        flat = flatten(bucket)
        call(flat, *(extra_args or ()))
        if call is dist.all_reduce:
            flat = flat / dist.get_world_size()
        for tensor, result in zip(bucket, unflatten(flat, bucket), strict=True):
            tensor.copy_(result)


class Reducer:
    """Averages the gradients of a module, or a list of tensors, across ranks when `reduce` is called.

    A module's parameters are broadcast from rank 0 first.
    """

    def __init__(self, module_or_grads_list: nn.Module | Iterable[Tensor]) -> None:
        self.module: nn.Module | None = None
        self.grads: list[Tensor] = []
        if isinstance(module_or_grads_list, nn.Module):
            self.module = module_or_grads_list
            flat_dist_call(self.module.parameters(), dist.broadcast, (0,))
            ranks.share_masters(None, self.module.parameters())
        else:
            self.grads = list(module_or_grads_list)

    def reduce(self) -> None:
        grads = self.grads if self.module is None else [p.grad for p in self.module.parameters() if p.grad is not None]
        flat_dist_call(grads, dist.all_reduce)
        reduced = set(map(id, grads))
        for record in session.current.records_of_thread():
            if record.stash.phase is Phase.UNSCALED:  # too late for scale_loss to see another rank's overflow
                upkeep.check_grads(record, (param for param in record.table.plain if id(param.grad) in reduced))
