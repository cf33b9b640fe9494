"""Module hooks that feed the two watches, and that copies of the model leave behind."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shim.diagnosis.backward import BackwardWatch, Call
from shim.diagnosis.forward import Batch, ForwardWatch
from shim.diagnosis.values import tensors_in


def readable() -> bool:
    """False while the code is being recorded, where reading a value would fail or be baked in."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class Hook:
    """Its copies and pickles do nothing."""

    def __init__(self, action: Callable[..., None] | None = None, name: str = "") -> None:
        self._action, self._name = action, name

    def __call__(self, module: nn.Module, *values: Any) -> None:
        if self._action is not None and readable():
            self._action(self._name, module, *values)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] = []


class Hooks:
    def __init__(self, model: nn.Module, forward: ForwardWatch, backward: BackwardWatch) -> None:
        self._forward, self._backward, self._thread = forward, backward, _Thread()
        self._handles = []
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # these take no hooks
                self._handles += [
                    module.register_forward_pre_hook(Hook(self._enter, name), prepend=True, with_kwargs=True),
                    module.register_forward_hook(Hook(self._leave, name), always_call=True),
                ]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _enter(self, name: str, module: nn.Module, *arguments: Any) -> None:
        calls, inputs = self._thread.calls, tensors_in(arguments)
        if not name:
            calls.clear()  # Ctrl-C runs no hooks on its way out
        if not calls:
            self._forward.begin(Batch(name, *arguments))
        self._forward.enter(name, module, calls[-1].module if calls else None, inputs)
        self._backward.claim(inputs, calls[-1] if calls else None)
        calls.append(Call(name, any(weight.requires_grad for weight in module.parameters(recurse=False))))

    def _leave(self, name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        calls, outputs = self._thread.calls, tensors_in(output)
        if not calls:  # the diagnosis began inside this call
            return
        self._backward.claim(outputs, calls.pop())
        self._forward.leave(name, module, outputs)
        if not calls:
            self._forward.end(name, outputs)
