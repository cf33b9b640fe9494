"""Casts in gradient hooks. The engine runs with the casts off, so each hook brings its own."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from shim.core.casts import state
from shim.core.casts.wrappers import Function, around
from shim.core.patching import replace, row
from shim.torch_private import autocast as private


class CastHook:
    """A hook that casts as `setting` says, or without one as the process does. It returns the dtypes that it got."""

    __wrapped__: Function

    def __init__(self, hook: Function, setting: state.Setting | None) -> None:
        functools.update_wrapper(self, hook)
        self.setting = setting

    @private.uncompiled
    def __call__(self, *args: Any) -> Any:
        with state.Scope(self.setting or [(device, True, half) for device, half in state.halves.items()]):
            result = self.__wrapped__(*args)
        return _like(result, args[1] if isinstance(args[0], nn.Module) else args[0])


def _like(result: Any, received: Any) -> Any:
    """Autograd refuses a replacement of another dtype."""
    if isinstance(result, tuple | list) and isinstance(received, tuple) and len(result) == len(received):
        return tuple(map(_like, result, received))
    return result.to(received.dtype) if isinstance(result, Tensor) and isinstance(received, Tensor) else result


def _as_here(hook: Function) -> Function:
    """`hook`, to run with the casts that are in force now."""
    setting = state.current()
    return CastHook(hook, setting) if any(enabled for _, enabled, _ in setting) else hook


@around
def _register(original: Function, tensor: Tensor, hook: Function) -> Any:
    return original(tensor, _as_here(hook))


@around
def _list_hooks(original: Function, module: nn.Module) -> Any:
    hooks = original(module)  # a list, or a list for each kind
    return [list(map(_as_here, item)) if isinstance(item, list) else _as_here(item) for item in hooks]


@row(
    "`Tensor.register_hook`, its sibling, and modules' backward hooks",
    when="O1, O4",
    why="A gradient hook casts as the code that registered it, or as its module's forward.",
)
def gradient_hooks(undo: ExitStack) -> None:
    for name in ("register_hook", "register_post_accumulate_grad_hook"):
        replace(undo, Tensor, name, _register)
    for name in private.MODULE_HOOK_LISTS:
        replace(undo, nn.Module, name, _list_hooks)


def cast_in_hooks(tensors: Iterable[Tensor], wanted: bool) -> None:
    """Give casts to the hooks that these tensors have already, or take them away."""
    for tensor in tensors:
        for hooks in private.gradient_hooks(tensor):
            for key, hook in hooks.items():
                if wanted != isinstance(hook, CastHook):
                    hooks[key] = CastHook(hook, None) if wanted else hook.__wrapped__
