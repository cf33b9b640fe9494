"""Where fresh scalers start. Scripts that call `initialize` for each batch or round must not search anew each time."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shim.core import session
from shim.core.policy import ScalePolicy
from shim.core.scaling.scaler import LossScaler

_STALLS = 2  # one short run that overflows is no pattern
_trained_by = WeakIdKeyDictionary()  # parameter -> the scalers of its latest optimizer to have had a pass


class _Round(NamedTuple):
    """The latest scalers that were made for parameters of some shapes."""

    scalers: list[LossScaler]
    stalls: Tensor  #: how many rounds in a row, ahead of this one, lost every pass to overflows


def note_training(params: Sequence[Tensor], scalers: list[LossScaler]) -> None:
    for param in params:
        _trained_by[param] = scalers


def fresh_scalers(params: Sequence[Tensor], scaling: ScalePolicy, count: int) -> list[LossScaler]:
    device = params[0].device if params and not params[0].is_meta else torch.device("cpu")
    scalers = [LossScaler(scaling, loss_id, device) for loss_id in range(count)]
    if scalers[0].dynamic:
        earlier = next(filter(None, map(_trained_by.get, params)), None)
        if earlier is not None and earlier[0].dynamic:
            for new, old in zip(scalers, earlier, strict=False):
                new.adopt(old.scale.clamp(new.settings.floor, new.settings.ceiling), old.counters)
        else:
            shapes = (param.shape for param in params if not torch.nn.parameter.is_lazy(param))
            _follow_stalled_rounds(scalers, hash((scaling, count, device, *shapes)))
    return scalers


def _follow_stalled_rounds(scalers: list[LossScaler], kind: int) -> None:
    """Each round of federated training may build a new model, and end before the scale has come down far enough.

    Apex starts every model afresh, and so do we until two rounds in a row have had no clean pass at all: with
    any weaker sign, unrelated short runs in one process would change each other. No value is read on the host.
    """
    rounds, thread = session.current.rounds, threading.current_thread()
    # A thread that still runs is another training. One that has ended may have been this one's last round.
    over = (key for key in list(rounds)[::-1] if key[0] == kind and (key[1] is thread or not key[1].is_alive()))
    last = rounds.pop(next(over, None), None)
    stalls = torch.zeros_like(scalers[0].scale)
    if last is not None:
        stalls, device = last.stalls, stalls.device
        if passes := sum(old.passes for old in last.scalers):
            # Counted from where the round began, which a loaded checkpoint may have moved.
            halvings = sum((old.initial / old.scale.to(device)).log2() for old in last.scalers)
            stalls = torch.where((stalls >= _STALLS) | (halvings > passes - 0.5), stalls + 1, 0)
        for new, old in zip(scalers, last.scalers, strict=True):
            goes_on = stalls >= _STALLS
            new.adopt(old.scale.to(device).where(goes_on, new.scale), old.counters.to(device) * goes_on)
    rounds[kind, thread] = _Round(scalers, stalls)
    for key in list(rounds)[:-64]:  # a search over architectures has new shapes each time
        rounds.pop(key, None)
