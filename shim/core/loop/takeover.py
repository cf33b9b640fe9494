"""Routes `step`, `zero_grad` and `add_param_group` of an optimizer, and of its wrappers, through the loop."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shim.core.loop import methods, step, update, upkeep
from shim.core.loop.record import RECORD, OptimizerRecord, find, is_optimizer, wrapper_chain
from shim.core.policy import HALVES, Policy
from shim.core.scaling.scaler import LossScaler
from shim.core.update import adopted, torch_optim
from shim.core.update.fused_base import FusedOptimizer
from shim.core.update.state import forget_state
from shim.core.weights import masters
from shim.torch_private import optim as private

HOOKS = "_shim_hooks"  #: the attribute with the handles of our state dict hooks
Lookup = Callable[[Any], Callable[..., Any]]
_STANDARD_ZERO_GRADS = (Optimizer.zero_grad, FusedOptimizer.zero_grad)


def take_over(optimizer: Any, policy: Policy, scalers: list[LossScaler]) -> OptimizerRecord:
    *wrappers, core = wrapper_chain(optimizer)
    record = find(optimizer)
    if record is None:
        record = upkeep.new_record(core, policy, scalers)
        _take_over_methods(core, record)
        _take_over_state(core, record)
    for wrapper in wrappers:
        if RECORD not in vars(wrapper):
            record.wrappers.add(wrapper)
            _take_over_methods(wrapper, record)
    upkeep.file_state_under_masters(record)
    return record


def find_or_adopt(optimizer: Any) -> OptimizerRecord | None:
    """As `find`, but also takes over a wrapper that was put round the optimizer after `initialize`."""
    record = getattr(optimizer, "__dict__", {}).get(RECORD)
    if record is None and is_optimizer(optimizer) and (record := find(optimizer)) is not None:
        if "param_groups" in vars(optimizer):  # an optimizer in its own right, as Lookahead is
            take_over(optimizer, record.policy, record.scalers)
        elif record.policy.masters and not methods.is_ours(optimizer, "step"):
            _replace_step(optimizer, partial(_step_of_proxy, record, methods.present(optimizer, "step")))
    return record


def _take_over_methods(owner: Any, record: OptimizerRecord) -> None:
    methods.put(owner, RECORD, record)
    lookup = (lambda self: type(self).step) if private.only_scheduled(owner) else methods.present(owner, "step")
    _replace_step(owner, partial(_step, record, lookup))
    if hasattr(owner, "zero_grad"):
        methods.replace(owner, "zero_grad", partial(_zero_grad, record, methods.present(owner, "zero_grad")))


def _replace_step(owner: Any, function: Callable[..., Any]) -> None:
    private.reports_to_schedulers(methods.replace(owner, "step", function))


def _step(record: OptimizerRecord, lookup: Lookup, caller: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's step hooks go round all of our work, so that they also run for a skipped step."""
    private.note_step(caller)
    own = lookup(caller)
    if vars(caller).get(RECORD) is not record:  # it was restored
        return own(caller, *args, **kwargs)
    bare = private.without_step_hooks(own) if private.takes_hooks(caller) else own
    is_standard = private.is_defined_by(bare, "torch.optim", FusedOptimizer.__module__) or adopted.stands_for(
        caller, own
    )
    run = partial(step.step, record, bare, is_standard)
    if bare is own or not private.is_observed(caller):
        return run(caller, *args, **kwargs)
    with step.keeping_master_grads(record):
        result = private.with_step_hooks(run)(caller, *args, **kwargs)
    if private.has_post_hooks(caller):
        _after_outside_edits(record)
    return result


def _step_of_proxy(record: OptimizerRecord, lookup: Lookup, caller: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A proxy may not take the inner step at all, as accelerate's while accumulating. So skipping is left to that."""
    private.note_step(caller)
    with step.keeping_master_grads(record):
        result = lookup(caller)(caller, *args, **kwargs)
    _after_outside_edits(record)
    return result


def _after_outside_edits(record: OptimizerRecord) -> None:
    """Hooks and proxies may edit the weights or the masters after the update."""
    if upkeep.follow_edits(record, final=True).masters:
        update.copy_down(record)


def _zero_grad(record: OptimizerRecord, lookup: Lookup, caller: Any, /, *args: Any, **kwargs: Any) -> Any:
    own, set_to_none = lookup(caller), args[0] if args else kwargs.get("set_to_none")
    if vars(caller).get(RECORD) is not record:  # it was restored
        return own(caller, *args, **kwargs)
    # We do the standard method's work ourselves: it would visit every master's `.grad`, one by one.
    standard = own in _STANDARD_ZERO_GRADS and kwargs.keys() <= {"set_to_none"}
    upkeep.zero_grad(record, getattr(caller, "set_grad_none", True) if set_to_none is None else set_to_none, standard)
    return None if standard else own(caller, *args, **kwargs)


def _take_over_state(optimizer: Any, record: OptimizerRecord) -> None:
    if record.policy.masters and hasattr(optimizer, "add_param_group"):
        adding = partial(_add_param_group, record, methods.present(optimizer, "add_param_group"))
        methods.replace(optimizer, "add_param_group", adding)
    handles = []
    if private.takes_hooks(optimizer):
        handles.append(optimizer.register_load_state_dict_post_hook(_after_loading, prepend=True))
    if type(optimizer) in torch_optim.CLASSES:
        handles.append(optimizer.register_state_dict_post_hook(torch_optim.export, prepend=True))
    methods.put(optimizer, HOOKS, handles)
    if type(optimizer).__module__.startswith("torch.optim"):  # these need state in their parameter's dtype
        for param in record.table.plain:
            state = optimizer.state.get(param, {}) if param.dtype in HALVES else {}
            for name, value in state.items():
                if name != "step" and isinstance(value, Tensor) and value.shape == param.shape:
                    state[name] = value.to(param.dtype)


def _after_loading(optimizer: Optimizer) -> None:
    forget_state(optimizer)
    if (record := vars(optimizer).get(RECORD)) is not None:  # a copy may have kept this hook
        upkeep.file_state_under_masters(record)
        record.skips.forget_overflow()
        record.replicas.resumed = True


def _add_param_group(record: OptimizerRecord, lookup: Lookup, caller: Any, /, param_group: Any) -> None:
    def with_master(entry: Any) -> Any:  # a tuple comes from named_parameters()
        return (entry[0], masters.master_of(entry[1])) if isinstance(entry, tuple) else masters.master_of(entry)

    # With its master in place, torch sees it if a parameter is in the optimizer already.
    params = param_group.get("params") if isinstance(param_group, dict) else None
    if params is not None and not isinstance(params, set):
        param_group["params"] = list(map(with_master, [params] if isinstance(params, Tensor) else params))
    lookup(caller)(caller, param_group)
    upkeep.follow_edits(record)
