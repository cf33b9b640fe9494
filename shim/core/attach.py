"""Ties optimizers, and wrappers of them, to their bindings. Only the instance changes, never its class."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shim.core import masters, stepping, stock, updates
from shim.core.binding import Binding
from shim.core.fused import FusedOptimizer
from shim.core.policy import HALVES, Policy
from shim.core.scaler import Scaler
from shim.torch_private import optim as private

_KEY = "_shim_binding"


def is_optimizer(candidate: Any) -> bool:
    has_step = callable(getattr(candidate, "step", None))
    return has_step and hasattr(candidate, "__dict__") and isinstance(getattr(candidate, "param_groups", None), list)


def layers(optimizer: Any) -> list[Any]:
    """The optimizer, then each one inside it that has the same parameter groups."""
    found = [optimizer]
    groups = list(map(id, optimizer.param_groups))
    for layer in found:
        for value in vars(layer).values():
            is_inner = not isinstance(value, type) and is_optimizer(value) and all(value is not f for f in found)
            if is_inner and list(map(id, value.param_groups)) == groups:
                found.append(value)
                break
    return found


def find(optimizer: Any) -> Binding | None:
    """The binding of an optimizer, or of the one that it wraps."""
    binding = getattr(optimizer, "__dict__", {}).get(_KEY)
    if binding is None and is_optimizer(optimizer):
        binding = peek(optimizer)
        if binding is not None and "param_groups" in vars(optimizer):  # an optimizer in its own right, as Lookahead is
            bind(optimizer, binding.policy, binding.scalers)
        elif binding is not None and binding.policy.masters:
            _copy_down_after(optimizer, binding)
    return binding


def peek(optimizer: Any) -> Binding | None:
    """As `find`, but changes nothing."""
    return next((vars(layer)[_KEY] for layer in layers(optimizer) if _KEY in vars(layer)), None)


def bind(optimizer: Any, policy: Policy, scalers: list[Scaler]) -> Binding:
    *wrappers, core = layers(optimizer)
    binding = peek(optimizer)
    if binding is None:
        binding = Binding(core, policy, scalers)
        _take_over(core, binding)
        _take_over_state(core, binding)
    for wrapper in wrappers:
        if _KEY not in vars(wrapper):
            binding.wrappers.add(wrapper)
            _take_over(wrapper, binding)
    binding.adopt_state()
    return binding


def _method(owner: Any, name: str) -> Callable[..., Any]:
    """The present method as a function of its owner, which it does not keep alive unless it already did."""
    if name not in vars(owner) and inspect.isfunction(function := getattr(type(owner), name, None)):
        return function
    bound = getattr(owner, name)
    return lambda _, *args, **kwargs: bound(*args, **kwargs)


def _replace(owner: Any, name: str, function: Callable[..., Any]) -> Any:
    """Make `function(owner, ...)` a method of this instance, without a reference cycle."""
    reference = weakref.ref(owner)

    @functools.wraps(getattr(type(owner), name, function))
    def method(_: Any, *args: Any, **kwargs: Any) -> Any:
        if (alive := reference()) is None:
            raise ReferenceError(
                f"The optimizer of this {name} is gone. Keep the optimizer itself, not only its method."
            )
        return function(alive, *args, **kwargs)

    vars(owner)[name] = MethodType(torch.compiler.disable(method), weakref.proxy(owner))
    return vars(owner)[name].__func__


def _take_over(owner: Any, binding: Binding) -> None:
    vars(owner)[_KEY] = binding
    bare = private.bare_step(owner)
    run = functools.partial(stepping.step, binding, bare or _method(owner, "step"), bare is not None)
    hooked = private.with_step_hooks(run)

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        private.note_step(self)
        if not bare or not private.is_observed(self):
            return run(self, *args, **kwargs)
        with binding.keeping_master_grads():
            result = hooked(self, *args, **kwargs)
        if binding.roster.masters and private.has_post_hooks(self):  # they may have edited either side
            binding.refresh()
            binding.copy_down_after_step()
        return result

    private.reports_to_schedulers(_replace(owner, "step", step))
    if hasattr(owner, "zero_grad"):
        _replace(owner, "zero_grad", functools.partial(_zero_grad, binding, _method(owner, "zero_grad")))


def _zero_grad(binding: Binding, own: Callable[..., Any], caller: Any, /, *args: Any, **kwargs: Any) -> Any:
    set_to_none = args[0] if args else kwargs.get("set_to_none")
    # We do the standard method's work ourselves: it would visit every master's `.grad`, one by one.
    standard = own in (Optimizer.zero_grad, FusedOptimizer.zero_grad) and kwargs.keys() <= {"set_to_none"}
    binding.zero_grad(getattr(caller, "set_grad_none", True) if set_to_none is None else set_to_none, standard)
    return None if standard else own(caller, *args, **kwargs)


def _take_over_state(optimizer: Any, binding: Binding) -> None:
    if binding.policy.masters and hasattr(optimizer, "add_param_group"):
        adding = functools.partial(_add_param_group, binding, _method(optimizer, "add_param_group"))
        _replace(optimizer, "add_param_group", adding)
    if private.takes_hooks(optimizer):
        optimizer.register_load_state_dict_post_hook(_after_loading, prepend=True)
    if type(optimizer) in stock.CLASSES:
        optimizer.register_state_dict_post_hook(stock.export, prepend=True)
    if type(optimizer).__module__.startswith("torch.optim"):  # these need state in their parameter's dtype
        for param in binding.roster.direct:
            state = optimizer.state.get(param, {}) if param.dtype in HALVES else {}
            for name, value in state.items():
                if name != "step" and isinstance(value, Tensor) and value.shape == param.shape:
                    state[name] = value.to(param.dtype)


def _after_loading(optimizer: Optimizer) -> None:
    updates.forget_state(optimizer)
    vars(optimizer)[_KEY].adopt_state()
    vars(optimizer)[_KEY].ranks.resumed = True


def _add_param_group(binding: Binding, own: Callable[..., Any], caller: Any, /, param_group: Any) -> None:
    def substituted(entries: Any) -> Iterator[Any]:
        for entry in entries:
            if isinstance(entry, tuple):  # from named_parameters()
                yield entry[0], masters.stand_in(entry[1])
            else:
                yield masters.stand_in(entry)

    # With its master in place, torch sees it if a parameter is in the optimizer already.
    params = param_group.get("params") if isinstance(param_group, dict) else None
    if params is not None and not isinstance(params, set):
        param_group["params"] = list(substituted([params] if isinstance(params, Tensor) else params))
    own(caller, param_group)
    binding.refresh()


def _copy_down_after(wrapper: Any, binding: Binding) -> None:
    """For a proxy made after `initialize`. It may edit the masters after the inner step, or not take that step at all,
    as accelerate's does while accumulating. So skipping is left to the inner step.
    """
    if wrapper in binding.late_wrappers:
        return
    binding.late_wrappers.add(wrapper)
    own_step = _method(wrapper, "step")

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        private.note_step(self)
        with binding.keeping_master_grads():
            result = own_step(self, *args, **kwargs)
        binding.refresh()
        binding.copy_down_after_step()
        return result

    private.reports_to_schedulers(_replace(wrapper, "step", step))
