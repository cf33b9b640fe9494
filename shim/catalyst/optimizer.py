"""The optimizer that a runner sees."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer

import shim
from shim import scaler_state
from shim.core.loop.record import OptimizerRecord, find

_KEY = "amp"


class AmpOptimizer(AcceleratedOptimizer):
    """accelerate's wrapper, with the loss scalers in its state.

    Catalyst's checkpoints have no place for an engine's state, and plain PyTorch ignores the extra key.
    """

    def __init__(self, optimizer: Any, device_placement: bool, clip: Callable[..., Any] | None = None) -> None:
        super().__init__(optimizer, device_placement=device_placement)
        self._clip = clip

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":  # not set yet, while unpickling
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def clipping(self, clip: Callable[..., Any]) -> AmpOptimizer:
        """A view of this optimizer that calls `clip` on the masters before each step."""
        return AmpOptimizer(self.optimizer, device_placement=False, clip=clip)

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if self._clip is not None and self.gradient_state.sync_gradients:
            self._clip(list(shim.master_params(self.optimizer)))
        super().step(closure)

    @property
    def step_was_skipped(self) -> bool:
        return shim.status(self.optimizer).last_step_skipped

    def _dynamic_record(self) -> OptimizerRecord | None:
        """None under a static scale, which is a setting: it is neither saved, nor replaced by another level's."""
        record = find(self.optimizer)
        return record if record is not None and record.policy.loss_scale == "dynamic" else None

    def state_dict(self) -> dict[str, Any]:
        state = dict(super().state_dict())
        if (record := self._dynamic_record()) is not None:
            state[_KEY] = {
                "scalers": scaler_state.save(record.scalers),
                "skip_next_step": record.skips.skip_pending(),
            }
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({key: value for key, value in state_dict.items() if key != _KEY})
        if _KEY in state_dict and (record := self._dynamic_record()) is not None:
            scaler_state.restore_scales(record.scalers, state_dict[_KEY]["scalers"])
            record.skips.may_skip = state_dict[_KEY]["skip_next_step"]
            record.skips.skip_flag.fill_(int(record.skips.may_skip))
