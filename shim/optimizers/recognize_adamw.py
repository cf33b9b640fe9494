"""Telling transformers' AdamW, under any name, from an optimizer that only looks like it.

Two checks, since neither is enough alone. The `step` may use only that class's few names and numbers, which rules out
a threshold, a warm-up or a side effect that a short trial would miss. Then a trial shows that it combines them rightly.
"""

from __future__ import annotations

import dis
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shim.core.update.fused_base import FusedOptimizer

_NAMES = {
    *("param_groups", "state", "grad", "data", "is_sparse", "RuntimeError", "len", "torch", "zeros_like", "math"),
    *("sqrt", "mul_", "add_", "addcmul_", "addcdiv_"),
}
_CONSTANTS = {
    *("params", "lr", "betas", "eps", "weight_decay", "correct_bias", "step", "exp_avg", "exp_avg_sq"),
    *(None, 0, 1, ("alpha",), ("value",)),
}


def steps_like(optimizer: Optimizer, reference: Callable[[Any], FusedOptimizer]) -> bool:
    """Whether the `step` of this optimizer's class does just what that of `reference`, our AdamW, does."""
    step: Any = type(optimizer).step
    while hasattr(step, "__wrapped__") and _is_torchs(step):  # step hooks and `no_grad`
        step = step.__wrapped__
    return hasattr(step, "__code__") and _keeps_to_the_vocabulary(step.__code__) and _passes_trial(step, reference)


def _is_torchs(function: Any) -> bool:
    """By its globals, since `functools.wraps` overwrites `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")


def _keeps_to_the_vocabulary(code: CodeType) -> bool:
    used = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_SMALL_INT"]
    constants = {value for value in (*code.co_consts, *used) if not (isinstance(value, str) and " " in value)}  # prose
    return set(code.co_names) <= _NAMES and constants <= _CONSTANTS and not code.co_freevars and code.co_argcount <= 2


def _passes_trial(step: Callable[..., Any], reference: Callable[[Any], FusedOptimizer]) -> bool:
    ours = reference(_trial_groups())
    wanted = _trial(ours, lambda: FusedOptimizer.step(ours))  # past the script's global step hooks
    theirs = SimpleNamespace(param_groups=_trial_groups(), state=defaultdict(dict))  # so that no other method runs
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the oldest releases call `add_` in a deprecated form
            found = _trial(theirs, lambda: step(theirs))
    except Exception:  # transformers' class needs nothing that the stand-in lacks
        return False
    return found.shape == wanted.shape and torch.allclose(found, wanted, rtol=1e-5, atol=1e-5)


def _trial_groups() -> list[dict[str, Any]]:
    options = dict(lr=0.3, betas=(0.6, 0.8), eps=0.1)
    return [
        {"params": [_ramp(-1, 2), _ramp(3, 1)], "weight_decay": decay, "correct_bias": corrected, **options}
        for decay, corrected in itertools.product((0.0, 0.4), (True, False))
    ]


@torch.no_grad()
def _trial(optimizer: Any, step: Callable[[], Any]) -> Tensor:
    """Every weight, gradient and entry of the state after three steps, in one vector."""
    pairs = [group["params"] for group in optimizer.param_groups]
    for size in 1.0, -0.02, 30.0:
        for first, second in pairs:
            first.grad, second.grad = _ramp(0, size), _ramp(size, 1) if size > 0 else None
        step()
    values = []
    for weight in itertools.chain(*pairs):
        state = dict(optimizer.state[weight])
        steps = float(state.pop("step"))
        values += [weight, weight.grad, _ramp(steps, steps), *(state[name] for name in sorted(state))]
    return torch.cat(values)


def _ramp(start: float, end: float) -> Tensor:
    return torch.linspace(start, end, 4, dtype=torch.float32, device="cpu")
