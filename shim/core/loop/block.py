"""The gradients of one `scale_loss` block: of its optimizers' parameters, and of models that no optimizer owns."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor, nn

from shim import kernels
from shim.core import events, session, tensor_lists
from shim.core.grads.reach import leaves_under
from shim.core.grads.stash import GradStash, Phase
from shim.core.grads.unscale import own_memory
from shim.core.loop.record import OptimizerRecord
from shim.core.replicas import sharded
from shim.core.scaling.scaler import LossScaler
from shim.core.update import live_settings

_of_models: weakref.WeakKeyDictionary[nn.Module, GradStash] = weakref.WeakKeyDictionary()
#: The id of one trained tensor of each model, to tell quickly whether an optimizer owns it.
_samples: weakref.WeakKeyDictionary[nn.Module, int | None] = weakref.WeakKeyDictionary()


def phases(records: Sequence[OptimizerRecord], models: Sequence[nn.Module]) -> set[Phase]:
    return {record.stash.phase for record in records} | {_of_models[m].phase for m in models if m in _of_models}


def _is_owned(tensor_id: int | None) -> bool:
    return any(tensor_id in record.table.trained_ids for record in session.current.records)


def unowned_models_of(loss: Tensor, records: Sequence[OptimizerRecord]) -> list[nn.Module]:
    """If the loss depends on none of the optimizers' parameters: the initialized models without one that it is for.

    DARTS scales the loss of its unrolled model under the architecture's optimizer.
    """
    if any(record.sharding for record in records):  # the loss depends on gathered copies of those
        return []
    for model in session.current.models:
        if model not in _samples:
            _samples[model] = next((id(param) for param in model.parameters() if param.requires_grad), None)
    unowned = [model for model in session.current.models if not _is_owned(_samples.get(model))]
    reached = set()
    for leaf in leaves_under(loss) if unowned else ():
        if any(id(leaf) in record.table.trained_ids for record in records):
            return []
        if not _is_owned(id(leaf)):
            reached.add(id(leaf))
    return [model for model in unowned if not reached.isdisjoint(tensor_lists.ids(events.trained_leaves(model)))]


def _left_to_optimizers(model: nn.Module, records: Sequence[OptimizerRecord]) -> bool:
    """A sharded model's gradients can only be unscaled through an optimizer."""
    if not sharded.is_sharded(model):
        return False
    if not any(record.sharding for record in records):
        raise RuntimeError(
            "This loss is for a sharded model whose optimizer was not passed to amp.scale_loss. Pass that optimizer, "
            "and build it after the model is sharded."
        )
    return True


class Block:
    """Entering sets the earlier gradients aside. If the block fails, leaving puts them back as they were."""

    def __init__(self, backward: events.BackwardPass, scaler: LossScaler, scale: Tensor) -> None:
        self._records: Sequence[OptimizerRecord] = backward.records
        models = [model for model in backward.models if not _left_to_optimizers(model, self._records)]
        self._model_stashes = [(model, _of_models.setdefault(model, GradStash())) for model in models]
        self._stashes = [record.stash for record in self._records] + [stash for _, stash in self._model_stashes]
        self._scaler, self._revision, self._scale = scaler, scaler.revision, scale

    def __enter__(self) -> Block:
        try:
            self._set_aside()
        except BaseException:
            self._abandon()
            raise
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure is not None:
            self._abandon()

    def _set_aside(self) -> None:
        """Each parameter goes to the first stash that has it, so that it is unscaled once."""
        taken: set[int] = set()
        for record in self._records:
            table = record.table
            weights, masters, plain = table.weights, table.masters, table.plain
            if tensor_lists.capturing(table.device):
                live_settings.pin(record, tensor_lists.present_grads(table.trained))
            if not taken.isdisjoint(table.trained_ids):
                masters = [master for weight, master in zip(weights, masters, strict=True) if id(weight) not in taken]
                weights, plain = ([p for p in params if id(p) not in taken] for params in (weights, plain))
            if len(self._stashes) > 1:
                taken |= table.trained_ids
            if not record.shared:
                record.master_grads.hide()
            record.stash.open(weights, masters, plain, self._scaler, self._scale)
            record.replicas.before_backward(record.stash)
        for model, stash in self._model_stashes:
            plain = [p for p in events.trained_leaves(model) if id(p) not in taken]
            taken.update(tensor_lists.ids(plain))
            stash.open([], [], plain, self._scaler, self._scale)

    def _abandon(self) -> None:
        for stash in self._stashes:
            stash.abandon()
        for record in self._records:
            record.zeroing.after_failed_pass()

    def keep_scaled(self) -> None:
        for stash in self._stashes:
            stash.delay(self._scaler, self._revision, self._scale)

    def unscale(self) -> None:
        """Divide by the scale, and add to the earlier gradients. The scaler's flag then says if any overflowed."""
        flag = self._scaler.overflow
        kernels.clear_flag(flag)
        if len(self._stashes) > 1:
            self._separate_stashes()
        for record in self._records:
            record.replicas.reduce_earlier(record.stash)  # the block itself may have turned the all-reduce on
            has_all = tensor_lists.same_objects(record.stash.weights, record.table.weights)
            half_grads = record.stash.close(self._scale, flag, record.master_grads)
            record.zeroing.after_pass(record.table, record.master_grads, half_grads if has_all else None)
            record.replicas.after_unscale()
        for _, stash in self._model_stashes:
            stash.close(self._scale, flag, None)

    def _separate_stashes(self) -> None:
        """Parameters of two optimizers may have got views of one gradient, which each would unscale in place."""
        params = [p for stash in self._stashes for p in stash.plain if p.grad is not None and not p.grad.is_sparse]
        grads = tensor_lists.grads(params)
        if (apart := own_memory(grads)) is not grads:
            tensor_lists.set_grads(params, apart)
