"""Notices a backward pass that goes round `scale_loss`, and so leaves gradients too large or too small by the scale."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from shim.core import events

_warned: weakref.WeakSet[Any] = weakref.WeakSet()


class WrongBackward(events.Listener):
    """Which of a block's two losses was differentiated, and when."""

    def pass_began(self, backward: events.BackwardPass) -> None:
        if backward.models or backward.returned or not backward.is_scaled or not backward.scaled_loss.requires_grad:
            return
        record = weakref.ref(backward.records[0])  # the script may keep the scaled loss, and with it our hook
        late_is_harmful = not (backward.delayed or backward.records[0].policy.masters)
        reached: set[str] = set()

        def on_scaled(_: Tensor) -> None:
            reached.add("scaled")
            if late_is_harmful and "exit" in reached:
                _warn_once(
                    record(),
                    "backward ran on the scaled loss after its amp.scale_loss block had ended, so nothing will unscale "
                    "these gradients. Move scaled_loss.backward() inside the `with` block.",
                )

        def on_exit(failure: type[BaseException] | None, *details: object) -> None:
            if failure is None and reached == {"loss"}:
                _warn_once(
                    record(),
                    "backward ran on the loss itself inside amp.scale_loss, so its gradients are divided by a scale "
                    "that they never had. Call backward on the tensor that amp.scale_loss yields.",
                )
            reached.add("exit")

        backward.scaled_loss.register_hook(on_scaled)
        backward.cleanup.push(on_exit)
        backward.cleanup.enter_context(backward.loss.register_hook(lambda _: reached.add("loss")))


def _warn_once(record: Any, message: str) -> None:
    if record is not None and record not in _warned:
        _warned.add(record)
        events.warn_at_caller(message)
