"""Finding the `keep_float32` call that cures an overflow, by running the batch again on copies of the model."""

from __future__ import annotations

import copy
import random
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shim.core.model import float32, forward, patterns, prepare
from shim.core.model.restore import restore
from shim.core.policy import HALVES
from shim.core.weights import masters
from shim.diagnosis.backward import BackwardWatch
from shim.diagnosis.findings import Cure, Report, Suspect
from shim.diagnosis.forward import Batch, ForwardWatch
from shim.diagnosis.hooks import Hooks
from shim.torch_private.modules import forward_hook_tables

_MOST_TRIALS = 40
_WHOLE = "*"


class _Outcome(NamedTuple):
    culprit: Suspect | None
    minus_infinity: Suspect | None  #: at the very end, where it may be a mask


def find(model: nn.Module | None, batch: Batch, seen: Suspect) -> Cure | None:
    """The cure for what was `seen` in `batch`. None if float32 goes wrong too."""
    guess = Cure((_candidates(seen)[0],), is_tried=False) if seen.is_half else None
    has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if model is None or forward.settings_of(model) is None or has_peers:  # alone, a collective would never return
        return guess
    try:
        with _same_randomness(model):
            return _search(lambda keep: _trial(model, batch, keep), seen)
    except Exception:  # the script's model or batch can't be copied, or no second one fits in memory
        return guess
    finally:
        forward.release_mixed_operands()


def _search(trial: Callable[[Sequence[str]], _Outcome], seen: Suspect) -> Cure | None:
    in_float32 = trial([_WHOLE])
    if in_float32.culprit or (in_float32.minus_infinity and seen.may_be_mask):
        return None

    def fault(keep: Sequence[str]) -> Suspect | None:
        outcome = trial(keep)
        return outcome.culprit or (None if in_float32.minus_infinity else outcome.minus_infinity)

    keep: list[str] = []
    suspect: Suspect | None = seen
    while suspect is not None:
        fresh = [name for name in _candidates(suspect) if not any(_covers(pattern, name) for pattern in keep)]
        if len(keep) == _MOST_TRIALS or fresh[0] == _WHOLE:
            return Cure((_WHOLE,), is_tried=True)
        keep = _with(keep, fresh[0])
        suspect = fault(keep)
    for pattern in keep[:-1]:
        if not fault(fewer := [other for other in keep if other != pattern]):
            keep = fewer
    return Cure(tuple(keep), is_tried=True)


def _candidates(suspect: Suspect) -> list[str]:
    """What to keep, smallest first. The model's own code gets float32 from the layers beside it."""
    steps = suspect.module.split(".")
    enclosing = [".".join(steps[:length]) for length in range(len(steps), 0, -1)]
    return [*(enclosing if suspect.module else suspect.beside), _WHOLE]


def _covers(pattern: str, name: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _with(keep: list[str], name: str) -> list[str]:
    """Where two layers of a stack overflow at the same place, the others soon may."""
    stack = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
    new = stack if any(fnmatchcase(other, stack) for other in keep) else name
    return [*(other for other in keep if not _covers(new, other)), new]


def _trial(model: nn.Module, batch: Batch, keep: Sequence[str]) -> _Outcome:
    settings = forward.settings_of(model)
    assert settings is not None
    twin, args, kwargs = _copy(model, batch)
    restore(twin)
    float32.request(part for pattern in keep for part in patterns.matches([twin], pattern))
    prepare.apply(twin, settings, lambda weight, unrounded: None)
    report = Report(twin, printed=None)
    watch = ForwardWatch(report)
    Hooks(twin, watch, BackwardWatch(report))
    with torch.no_grad():
        twin.get_submodule(batch.module)(*args, **kwargs)
    return _Outcome(watch.culprit, watch.suspect)


class _Detaching(TorchFunctionMode):
    """`deepcopy` refuses the results of a forward pass, which models keep in attributes."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _copy(model: nn.Module, batch: Batch) -> tuple[nn.Module, Any, Any]:
    """With unrounded weights, and without the script's hooks, which must not hear of a trial."""
    known: dict[int, Any] = {}
    for weight in model.parameters():
        if weight.dtype in HALVES:
            known[id(weight)] = nn.Parameter(masters.full_precision(weight), weight.requires_grad)
    for table in (table for module in model.modules() for table in forward_hook_tables(module)):
        torchs = [item for item in table.items() if type(item[1]).__module__.startswith("torch.nn.utils")]
        known[id(table)] = OrderedDict(torchs)  # as `weight_norm`, which makes the weight
    with _Detaching():
        return copy.deepcopy((model, batch.args, batch.kwargs), known)


@contextmanager
def _same_randomness(model: nn.Module) -> Iterator[None]:
    """Training goes on with the random numbers that it would have had."""
    with ExitStack() as undo:
        gpus = {weight.device for weight in model.parameters() if not weight.is_cpu}
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for gpu in gpus:
            undo.enter_context(torch.random.fork_rng([gpu], device_type=gpu.type))
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy.random"):
            undo.callback(numpy.set_state, numpy.get_state())
        yield
