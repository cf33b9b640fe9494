"""The `.grad` of a set of parameters, on its way through `scale_loss` blocks."""

from __future__ import annotations

import enum

from torch import Tensor

from shim import kernels
from shim.core import bulk
from shim.core.master_grads import MasterGrads
from shim.core.scaler import Scaler
from shim.core.unscaling import unscale


class Phase(enum.Enum):
    UNSCALED = enum.auto()
    IN_BLOCK = enum.auto()
    DELAYED = enum.auto()  #: after `delay_unscale=True`: still scaled


class Gradients:
    """While gradients are scaled, the unscaled ones of earlier passes wait here, or on the masters."""

    def __init__(self) -> None:
        self._release()

    def _release(self) -> None:
        self.phase = Phase.UNSCALED
        self.weights: list[Tensor] = []
        self.masters: list[Tensor] = []
        self.direct: list[Tensor] = []
        self.earlier: list[Tensor | None] = []  #: parallel to `direct`
        self._backup: list[Tensor | None] | None = None  # the delayed gradients as they were on entry
        self._delayed_by: tuple[Scaler, int, Tensor] | None = None
        self._delayed_versions: list[int] = []

    def _scaled(self) -> list[Tensor]:
        return bulk.present_grads(self.weights + self.direct)

    def still_delayed(self) -> bool:
        """Whether delayed gradients are waiting. If the script has zeroed them, the earlier ones go too."""
        if self.phase is Phase.DELAYED and self._delayed_versions:
            scaled = self._scaled()
            edited = bulk.versions(scaled) != self._delayed_versions
            if not scaled or (edited and not kernels.squared_norms(scaled).any()):
                self._release()
        return self.phase is Phase.DELAYED

    def discard(self) -> None:
        """The gradients are being zeroed, so what waits here must not come back."""
        if self.phase is Phase.DELAYED:
            self._release()
        self.earlier, self._backup = [None] * len(self.direct), None

    def open(
        self, weights: list[Tensor], masters: list[Tensor], direct: list[Tensor], scaler: Scaler, scale: Tensor
    ) -> None:
        if self.still_delayed():
            self._resume(scaler, scale)
            known = set(bulk.ids(self.weights + self.direct))
            masters = [master for weight, master in zip(weights, masters, strict=True) if id(weight) not in known]
            weights, direct = ([p for p in params if id(p) not in known] for params in (weights, direct))
        self.earlier = self.earlier + bulk.grads(direct)
        self.weights, self.masters, self.direct = self.weights + weights, self.masters + masters, self.direct + direct
        self.phase = Phase.IN_BLOCK
        bulk.clear_grads(weights + direct)
        if self._delayed_by is not None:
            # Autograd adds to these in place, so a backward that fails half-way could not be taken out again.
            self._backup = [None if grad is None else grad.clone() for grad in bulk.grads(self.weights + self.direct)]

    def _resume(self, scaler: Scaler, scale: Tensor) -> None:
        """Bring delayed gradients to this pass's scale."""
        assert self._delayed_by is not None
        earlier_scaler, revision, earlier_scale = self._delayed_by
        if earlier_scaler is not scaler or revision != scaler.revision:
            ratio = scale / earlier_scale.to(scale.device)
            for grad in self._scaled():
                grad.mul_(ratio.to(grad.device))
            self._delayed_by = scaler, scaler.revision, scale

    def delay(self, scaler: Scaler, revision: int, scale: Tensor) -> None:
        self._delayed_by = scaler, revision, scale
        self._pause()

    def _pause(self) -> None:
        self.phase, self._backup = Phase.DELAYED, None
        self._delayed_versions = bulk.versions(self._scaled())

    def close(self, scale: Tensor, flag: Tensor, master_grads: MasterGrads | None) -> list[Tensor | None]:
        """Unscale, and add up. Returns the gradients of `weights`, which stay scaled."""
        halves = bulk.grads(self.weights)
        if master_grads is not None and halves:
            master_grads.accumulate(self.masters, halves, scale, flag)
        self._backup = self._delayed_by = None
        grads = bulk.grads(self.direct)
        fresh, targets, earlier = bulk.where_present(grads, self.direct, self.earlier)
        if fresh and (results := unscale(targets, fresh, earlier, scale, flag)[0]) is not fresh:
            bulk.set_grads(targets, results)
        if len(fresh) < len(grads):
            for param, grad, before in zip(self.direct, grads, self.earlier, strict=True):
                if grad is None and before is not None:
                    bulk.set_grads([param], [before])
        self._release()
        return halves

    def abandon(self) -> None:
        """The block failed: put everything back as it was on entry."""
        if self.phase is not Phase.IN_BLOCK:
            return
        if self._delayed_by is None:
            bulk.clear_grads(self.weights)
            bulk.set_grads(self.direct, self.earlier)
            self._release()
            return
        if self._backup is not None:
            bulk.set_grads(self.weights + self.direct, self._backup)
        self._pause()
