"""The reverse of `initialize`: plain float32 models and optimizers, and torch as it was."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from shim.core import casts, patching, session, tensor_lists
from shim.core.loop import methods, update, upkeep
from shim.core.loop.initialize import parameters_of
from shim.core.loop.record import OptimizerRecord, find, wrapper_chain
from shim.core.loop.takeover import HOOKS
from shim.core.model import restore as models
from shim.core.policy import HALVES, OptionError
from shim.core.update import torch_optim
from shim.core.update.state import forget_state
from shim.core.weights import masters, state_view


def restore(modules: Sequence[nn.Module], optimizers: Sequence[Any]) -> None:
    """Every optimizer of these models goes too, named or not, since its masters would stand for nothing."""
    state = session.current
    params = {id(param): param for module in modules for param in module.parameters()}
    named = list(map(find, optimizers))
    records = [record for record in state.records if record in named or not record.table.trained_ids.isdisjoint(params)]
    for record in records:
        upkeep.require_unscaled(record, "amp.restore")
        if any(id(weight) not in params for weight in upkeep.follow_edits(record).weights):
            raise OptionError(
                f"This {type(record.optimizer).__name__} also trains half weights of a model that amp.restore did not "
                "get. Pass all of its models, as a list."
            )

    grads = {key: grad for record in records for key, grad in _finish_step(record).items()}
    mastered = list(filter(masters.has_master, params.values()))
    for module in modules:
        models.restore(module)
        state.models.discard(module)
    tensor_lists.clear_grads(mastered)  # a half weight's own gradient is still scaled
    for record in records:
        tensor_lists.set_grads(record.table.trained, (grads[id(param)] for param in record.table.trained))
        _release(record, [optimizer for optimizer, its in zip(optimizers, named, strict=True) if its is record])
    for param in mastered:
        masters.forget(param)
    if not any(True for _ in (*state.models, *state.records)):
        patching.undo_all()


def _finish_step(record: OptimizerRecord) -> dict[int, Tensor | None]:
    """Settle edits as a step would. Returns the true gradients by their parameter's id: none after an overflow."""
    upkeep.drop_stale_grads(record)
    table = upkeep.follow_edits(record, final=True)
    update.copy_down(record)
    record.master_grads.reveal()
    overflowed = record.skips.skip_pending()
    pairs = zip(table.trained, tensor_lists.grads(table.masters + table.plain), strict=True)
    return {id(p): None if overflowed or grad is None else _widened(grad) for p, grad in pairs}


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value


def _release(record: OptimizerRecord, named: list[Any]) -> None:
    optimizer = record.optimizer
    layers = [optimizer, *record.wrappers, *(layer for each in named for layer in wrapper_chain(each))]
    if type(optimizer) in torch_optim.CLASSES:  # its state dict is what plain PyTorch would have left
        params, saved = parameters_of([optimizer]), optimizer.state_dict()["state"]
        optimizer.state.clear()
        optimizer.state.update({params[row]: entry for row, entry in saved.items()})
    state_view.release(layers)
    for entry in getattr(optimizer, "state", {}).values():
        if isinstance(entry, dict):
            entry.update({name: _widened(value) for name, value in entry.items()})
    for group in optimizer.param_groups:
        group["params"][:] = map(masters.weight_of, group["params"])
    forget_state(optimizer)
    for handle in vars(optimizer)[HOOKS]:
        handle.remove()
    for layer in layers:
        methods.take_off(layer)
        session.current.bypassed.add(layer)  # so that the script's `scale_loss` goes on working, and does nothing
    session.current.records.discard(record)


def restore_torch() -> None:
    """Turn the casts off, and take back every other change to torch."""
    casts.disable()
    patching.undo_all()


def reset() -> None:
    """Go back to how the process was before the first `initialize`."""
    restore_torch()
    vars(session.current).update(vars(session.Session()))
