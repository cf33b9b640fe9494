"""What keeps ranks in agreement under DistributedDataParallel, which sees only the half weights and one pass."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from shim.core import patching, tensor_lists
from shim.core.grads.stash import GradStash
from shim.core.policy import OptionError
from shim.core.scaling.scaler import LossScaler
from shim.core.weights import masters
from shim.core.weights.sync import MasterSync
from shim.core.weights.table import ParamTable
from shim.torch_private import versions
from shim.torch_private.distributed import may_leave_early, reduced_parameters

_wrappers: list[weakref.ref[DistributedDataParallel]] = []  # oldest first, which is the same order on every rank


def running() -> bool:
    return dist.is_available() and dist.is_initialized()


@patching.row(
    "A hook on the registration of submodules",
    when="master weights or a dynamic scale",
    why="Finds each `DistributedDataParallel`, so that all ranks start from the same masters and skip the same steps.",
)
def watch_for_wrappers(undo: ExitStack) -> None:
    """Scripts wrap a model after `initialize`, and never show the wrapper to us."""
    undo.enter_context(register_module_module_registration_hook(_on_submodule))
    undo.callback(_wrappers.clear)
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
    dtype = functools.reduce(torch.promote_types, tensor_lists.dtypes(tensors), torch.float32)
    flat = torch.cat([tensor.detach().to(tensors[0].device, dtype).reshape(-1) for tensor in tensors])
    collective(flat)
    for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.detach().copy_(part.view(tensor.shape))


def share_masters(group: dist.ProcessGroup | None, params: Iterable[Tensor]) -> None:
    """Give every rank the first one's masters, for those of `params` that have one."""
    weights = list(filter(masters.has_master, params))
    if weights and dist.get_world_size(group) > 1:
        values = list(map(masters.full_precision, weights))
        _coalesced(values, lambda flat: versions.broadcast_from_first(flat, group))
        for weight, value in zip(weights, values, strict=True):
            masters.load(weight, value)


class Link:
    """One DDP, and the ids of those of an optimizer's parameters that it reduces."""

    def __init__(self, ddp: DistributedDataParallel, members: set[int]) -> None:
        self.ddp, self.members = weakref.ref(ddp), members
        self.unreduced = False  #: the accumulated gradients hold a pass that DDP did not reduce


class DDPReplicas:
    """One optimizer's dealings with the other ranks."""

    def __init__(self) -> None:
        self.resumed = False  #: the optimizer has loaded a state, so its masters are a checkpoint's on every rank
        self.reduced_later = False  #: an engine averages the gradients over all ranks after each pass has ended
        self._links: list[Link] = []
        self._found_for: tuple[ParamTable, list[int]] | None = None

    def _live(self) -> list[tuple[Link, DistributedDataParallel]]:
        return [(link, ddp) for link in self._links if (ddp := link.ddp()) is not None] if running() else []

    def join(self, table: ParamTable, sync: MasterSync) -> None:
        """Before a pass: find the wrappers of these parameters, and start from the same masters everywhere."""
        if not running() or self._found_for == (table, tensor_lists.ids(_wrappers)):
            return
        first = self._found_for is None
        self._found_for = table, tensor_lists.ids(_wrappers)
        before = {id(ddp): link for link, ddp in self._live()}
        self._links = []
        for ddp in [ddp for ref in _wrappers if (ddp := ref()) is not None]:
            if members := table.trained_ids.intersection(tensor_lists.ids(reduced_parameters(ddp.module))):
                link = before.get(id(ddp)) or Link(ddp, set())
                added = members - link.members
                if new := [weight for weight in table.weights if id(weight) in added]:
                    share_masters(ddp.process_group, new)
                    sync.pull_weight_edits(everything=True)
                link.members = members
                self._links.append(link)
        if first and not self._links and not self.resumed and dist.get_world_size() > 1:
            # The script keeps its ranks in step by other means, which can have reached the half weights only.
            for weight in table.weights:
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

    def before_backward(self, stash: GradStash) -> None:
        for link, ddp in self._live():
            if ddp.gradient_as_bucket_view:  # the coming backward overwrites the buckets
                stash.earlier = [
                    grad.clone() if grad is not None and id(param) in link.members else grad
                    for param, grad in zip(stash.plain, stash.earlier, strict=True)
                ]
        self.reduce_earlier(stash)

    def reduce_earlier(self, stash: GradStash) -> None:
        """DDP reduces this pass alone, so reduce what earlier passes under `no_sync` have left."""
        for link, ddp in self._live():
            # The first flag is what the script asks for now; the second, what the last forward was told.
            flags = ddp.require_backward_grad_sync, ddp.require_forward_param_sync
            if link.unreduced and any(flags):
                _reduce_earlier(ddp, link.members, stash)
                link.unreduced = False

    def after_unscale(self) -> None:
        for link, ddp in self._live():
            link.unreduced |= not (ddp.require_backward_grad_sync and ddp.require_forward_param_sync)

    def after_step(self) -> None:
        for link in self._links:
            link.unreduced = False

    def groups(self) -> list[dist.ProcessGroup]:
        """The process groups that must agree on an overflow."""
        groups: list[Any] = [ddp.process_group for _, ddp in self._live()]
        groups += [dist.group.WORLD] if self.reduced_later and running() else []
        return [group for group in groups if dist.get_world_size(group) > 1]


def _reduce_earlier(ddp: DistributedDataParallel, members: set[int], stash: GradStash) -> None:
    sources = stash.weights + stash.plain
    targets = stash.masters + stash.plain
    earlier = tensor_lists.grads(stash.masters) + stash.earlier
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
    count = len(stash.masters)
    tensor_lists.set_grads(stash.masters, earlier[:count])
    stash.earlier = earlier[count:]


def agree(groups: dict[dist.ProcessGroup, torch.device], scaler: LossScaler, loss: Tensor) -> Tensor:
    """Give every rank the same overflow flag and scaler. Returns a loss that is finite only if every rank's is.

    A pass that involves no DDP can have moved the scale on some ranks only. DDP has then averaged gradients of
    different scales, so that counts as an overflow, and all go on from the lowest scale.
    """
    scale, bad_loss = scaler.scale.reshape(1), ~loss.to(scaler.scale.device).reshape(1).isfinite()
    parts = scaler.overflow.reshape(1), bad_loss, scale, -scale, -scaler.counters
    message = torch.cat([part.to(scale.device, torch.float64) for part in parts])
    for group, device in groups.items():  # each with the device on which it communicates
        dist.all_reduce(message := message.to(device), dist.ReduceOp.MAX, group)
    message = message.to(scale.device)
    overflow, bad_loss, highest, lowest, counters = *message[:3], -message[3], -message[4:]
    scaler.overflow.copy_((overflow != 0) | (highest != lowest))
    scaler.adopt(lowest, counters)
    return torch.where(bad_loss != 0, torch.nan, 0.0).float()
