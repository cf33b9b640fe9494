"""What keeps ranks in agreement under DistributedDataParallel, which sees only the half weights and one pass."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from shim.core import bulk, masters
from shim.core.gradients import Gradients
from shim.core.policy import OptionError
from shim.core.roster import Roster
from shim.core.scaler import Scaler
from shim.torch_private.distributed import may_leave_early, reduced_parameters

_wrappers: list[weakref.ref[DistributedDataParallel]] = []  # oldest first, which is the same order on every rank


def running() -> bool:
    return dist.is_available() and dist.is_initialized()


@functools.cache
def watch_for_wrappers() -> None:
    """Scripts wrap a model after `initialize`, and never show the wrapper to us."""
    register_module_module_registration_hook(_on_submodule)
    if running():
        found = [item for item in gc.get_objects() if issubclass(type(item), DistributedDataParallel)]
        _wrappers.extend(map(weakref.ref, found))


def _on_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "module" and child is not None and isinstance(parent, DistributedDataParallel):
        is_new = "module" not in dict(parent.named_children())
        if is_new:
            _wrappers[:] = [*(ref for ref in _wrappers if ref() is not None), weakref.ref(parent)]
            share_masters(parent.process_group, reduced_parameters(child))


def _coalesced(tensors: list[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Run one in-place collective over all the tensors."""
    dtype = functools.reduce(torch.promote_types, bulk.dtypes(tensors), torch.float32)
    flat = torch.cat([tensor.detach().to(tensors[0].device, dtype).reshape(-1) for tensor in tensors])
    collective(flat)
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.detach().copy_(part.view(tensor.shape))


def share_masters(group: dist.ProcessGroup | None, params: Iterable[Tensor]) -> None:
    """Give every rank the first one's masters, for those of `params` that have one."""
    weights = list(filter(masters.has_master, params))
    if weights and dist.get_world_size(group) > 1:
        values = list(map(masters.full_precision, weights))
        _coalesced(values, lambda flat: dist.broadcast(flat, group=group, group_src=0))
        for weight, value in zip(weights, values, strict=True):
            masters.load(weight, value)


class Link:
    """One DDP, and the ids of those of an optimizer's parameters that it reduces."""

    def __init__(self, ddp: DistributedDataParallel, members: set[int]) -> None:
        self.ddp, self.members = weakref.ref(ddp), members
        self.unreduced = False  #: the accumulated gradients hold a pass that DDP did not reduce


class Ranks:
    """One optimizer's dealings with the other ranks."""

    def __init__(self) -> None:
        self.resumed = False  #: the optimizer has loaded a state, so its masters are a checkpoint's on every rank
        self._links: list[Link] = []
        self._found_for: tuple[Roster, list[int]] | None = None

    def _live(self) -> list[tuple[Link, DistributedDataParallel]]:
        return [(link, ddp) for link in self._links if (ddp := link.ddp()) is not None] if running() else []

    def join(self, roster: Roster) -> None:
        """Before a pass: find the wrappers of these parameters, and start from the same masters everywhere."""
        if not running() or self._found_for == (roster, bulk.ids(_wrappers)):
            return
        first = self._found_for is None
        self._found_for = roster, bulk.ids(_wrappers)
        mine = set(bulk.ids(roster.weights + roster.direct))
        before = {id(ddp): link for link, ddp in self._live()}
        self._links = []
        for ddp in [ddp for ref in _wrappers if (ddp := ref()) is not None]:
            if members := mine.intersection(bulk.ids(reduced_parameters(ddp.module))):
                link = before.get(id(ddp)) or Link(ddp, set())
                added = members - link.members
                if new := [weight for weight in roster.weights if id(weight) in added]:
                    share_masters(ddp.process_group, new)
                    roster.follow(everything=True)
                link.members = members
                self._links.append(link)
        if first and not self._links and not self.resumed and dist.get_world_size() > 1:
            # The script keeps its ranks in step by other means, which can have reached the half weights only.
            for weight in roster.weights:
                masters.round_unless_loaded(weight)

    def require_even_inputs(self) -> None:
        if any(may_leave_early(ddp) for _, ddp in self._live()):
            raise OptionError(
                "Under join(), a rank that runs out of data would miss the changes to the loss scale and the master "
                "weights, and the ranks would drift apart. Pass join(throw_on_early_termination=True), give all ranks "
                "the same number of batches, or use O4, which has neither."
            )

    def replaces_grads(self) -> bool:
        """Whether a forward may swap the gradients for copies, as DDP does when it rebuilds buckets that they view."""
        return any(ddp.gradient_as_bucket_view for _, ddp in self._live())

    def before_backward(self, gradients: Gradients) -> None:
        for link, ddp in self._live():
            if ddp.gradient_as_bucket_view:  # the coming backward overwrites the buckets
                gradients.earlier = [
                    grad.clone() if grad is not None and id(param) in link.members else grad
                    for param, grad in zip(gradients.direct, gradients.earlier, strict=True)
                ]
        self.reduce_earlier(gradients)

    def reduce_earlier(self, gradients: Gradients) -> None:
        """DDP reduces this pass alone, so reduce what earlier passes under `no_sync` have left."""
        for link, ddp in self._live():
            # The first flag is what the script asks for now; the second, what the last forward was told.
            flags = ddp.require_backward_grad_sync, ddp.require_forward_param_sync
            if link.unreduced and any(flags):
                _reduce_earlier(ddp, link.members, gradients)
                link.unreduced = False

    def after_unscaling(self) -> None:
        for link, ddp in self._live():
            link.unreduced |= not (ddp.require_backward_grad_sync and ddp.require_forward_param_sync)

    def after_step(self) -> None:
        for link in self._links:
            link.unreduced = False

    def groups(self) -> list[dist.ProcessGroup]:
        """The process groups that must agree on an overflow."""
        groups = [ddp.process_group for _, ddp in self._live()]
        return [group for group in groups if dist.get_world_size(group) > 1]


def _reduce_earlier(ddp: DistributedDataParallel, members: set[int], gradients: Gradients) -> None:
    sources = gradients.weights + gradients.direct
    targets = gradients.masters + gradients.direct
    earlier = bulk.grads(gradients.masters) + gradients.earlier
    rows = [i for i, source in enumerate(sources) if id(source) in members and source.requires_grad]
    if not rows:
        return
    if ddp.find_unused_parameters:  # DDP counts these as used, and then insists on finding a gradient
        for i in rows:
            if earlier[i] is not None and not earlier[i].is_sparse and sources[i].grad is None:
                sources[i].grad = torch.zeros_like(sources[i])
    values = [torch.zeros_like(targets[i]) if earlier[i] is None else earlier[i].to_dense() for i in rows]
    present = torch.tensor([earlier[i] is not None for i in rows], dtype=torch.float32, device=values[0].device)
    divisor = dist.get_world_size(ddp.process_group) if getattr(ddp, "gradient_average", True) else 1
    _coalesced([*values, present], lambda flat: dist.all_reduce(flat.div_(divisor), group=ddp.process_group))
    for i, value, used in zip(rows, values, present.tolist(), strict=True):
        if used:
            earlier[i] = value.to_sparse(1) if earlier[i] is not None and earlier[i].is_sparse else value
    count = len(gradients.masters)
    bulk.set_grads(gradients.masters, earlier[:count])
    gradients.earlier = earlier[count:]


def agree(groups: list[dist.ProcessGroup], scaler: Scaler, loss: Tensor) -> Tensor:
    """Give every rank the same overflow flag and scaler. Returns a loss that is finite only if every rank's is.

    A pass that involves no DDP can have moved the scale on some ranks only. DDP has then averaged gradients of
    different scales, so that counts as an overflow, and all go on from the lowest scale.
    """
    scale, bad_loss = scaler.scale.reshape(1), ~loss.to(scaler.scale.device).reshape(1).isfinite()
    parts = scaler.overflow.reshape(1), bad_loss, scale, -scale, -scaler.counters
    message = torch.cat([part.to(scale.device, torch.float64) for part in parts])
    for group in dict.fromkeys(groups):
        dist.all_reduce(message, dist.ReduceOp.MAX, group)
    overflow, bad_loss, highest, lowest, counters = *message[:3], -message[3], -message[4:]
    scaler.overflow.copy_((overflow != 0) | (highest != lowest))
    scaler.adopt(lowest, counters)
    return torch.where(bad_loss != 0, torch.nan, 0.0).float()
