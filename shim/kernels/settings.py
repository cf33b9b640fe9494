"""What the kernels are told. Field order is that of the `Settings` structs and the slots in csrc/."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple


class SgdSettings(NamedTuple):
    lr: float
    momentum: float
    dampening: float
    decay: float
    nesterov: bool
    decay_after_momentum: bool


class AdamSettings(NamedTuple):
    """Also LAMB's and NovoGrad's. Betas travel as 1 - beta, which float32 holds far more exactly."""

    lr: float
    fade1: float  #: 1 - beta1
    fade2: float  #: 1 - beta2
    eps: float
    decay: float
    decoupled: bool  #: add the decay to the update, not to the gradient
    bias_correction: bool = True
    grad_averaging: bool = True  #: weight the gradient by 1 - beta1, not by 1
    step: int = 0  #: added to each row's step counter, if it has one


class EarlyAdamSettings(NamedTuple):
    lr: float
    fade1: float  #: 1 - beta1
    fade2: float  #: 1 - beta2
    eps: float
    decay: float
    bias_correction: bool
    eps_inside_sqrt: bool
    decay_after_update: bool  #: w -= lr * decay * w on the new weight, in place of adding decay * w to the update
    step: int = 0  #: added to each row's step counter


class AdagradSettings(NamedTuple):
    lr: float
    eps: float
    decay: float
    decoupled: bool


class ScaleSettings(NamedTuple):
    dynamic: bool
    window: int  #: clean passes between doublings
    floor: float
    ceiling: float
    neutral: float  #: where the scale stops for a non-finite loss, which no scale can cure
    loss_id: int


class Counter(IntEnum):
    """Slots of a scaler's int32 counters."""

    CLEAN = 0  #: passes since the last overflow or doubling
    BOTTOMED = 1  #: the last pass overflowed at the floor


class Slot(IntEnum):
    """Slots of an optimizer's int32 ledger. Scales are stored as their float32 bits."""

    PENDING = 0  #: the next step is to be skipped
    LOSS_ID = 1  #: of the overflow behind the pending skip
    SCALE = 2  #: after that overflow
    BAD_LOSS = 3  #: that overflow's loss was itself not finite
    TAKEN = 4
    SKIPPED = 5
    STREAK = 6  #: skips since the last step taken
    RING = 7  #: (LOSS_ID, SCALE) of the latest RING_SIZE skips


RING_SIZE = 64
LEDGER_SIZE = Slot.RING + 2 * RING_SIZE
