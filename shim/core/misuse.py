"""Notices a backward pass that goes round `scale_loss`, and so leaves gradients too large or too small by the scale."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

from torch import Tensor

from shim.core import alarms, bulk


class BackwardWatch:
    """Which of a block's two losses was differentiated, and when."""

    def __init__(self) -> None:
        self._warned = False

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            alarms.warn(message)

    @contextlib.contextmanager
    def over(self, loss: Tensor, scaled: Tensor, late_is_harmful: bool) -> Iterator[None]:
        if not scaled.requires_grad:
            yield
            return
        reached: set[str] = set()

        def on_scaled(_: Tensor) -> None:
            reached.add("scaled")
            if late_is_harmful and "exit" in reached:
                self._warn(
                    "backward ran on the scaled loss after its amp.scale_loss block had ended, so nothing will unscale "
                    "these gradients. Move scaled_loss.backward() inside the `with` block."
                )

        scaled.register_hook(on_scaled)
        with loss.register_hook(lambda _: reached.add("loss")):
            yield
        if reached == {"loss"}:
            self._warn(
                "backward ran on the loss itself inside amp.scale_loss, so its gradients are divided by a scale that "
                "they never had. Call backward on the tensor that amp.scale_loss yields."
            )
        reached.add("exit")


class StrayGrads:
    """Scaled gradients that others' passes leave with an optimizer which no pass has ever named."""

    def __init__(self) -> None:
        self._found: list[tuple[Tensor, weakref.ref[Tensor], int]] = []
        self._warned = False

    @contextlib.contextmanager
    def over(self, params: list[Tensor]) -> Iterator[None]:
        grads = bulk.present_grads(params)
        before = set(zip(bulk.ids(grads), bulk.versions(grads), strict=True))
        yield
        now, owners = bulk.where_present(bulk.grads(params), params)
        rows = zip(owners, now, bulk.versions(now), strict=True)
        if new := [(p, weakref.ref(grad), version) for p, grad, version in rows if (id(grad), version) not in before]:
            self._found = new

    def before_step(self) -> None:
        found, self._found = self._found, []
        still = [(p, grad, version) for p, seen, version in found if (grad := seen()) is not None and p.grad is grad]
        stray = [p for p, grad, version in still if bulk.versions([grad]) == [version]]
        if stray and not self._warned:
            self._warned = True
            alarms.scaled_gradients(stray)
