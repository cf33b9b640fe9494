"""The `.grad` of a set of parameters, on its way through `scale_loss` blocks."""

from __future__ import annotations

import enum

from torch import Tensor

from shim.core import tensor_lists
from shim.core.grads.master_grads import MasterGrads
from shim.core.grads.unscale import unscale
from shim.core.scaling.scaler import LossScaler


class Phase(enum.Enum):
    UNSCALED = enum.auto()
    IN_BLOCK = enum.auto()
    DELAYED = enum.auto()  #: after `delay_unscale=True`: still scaled


class GradStash:
    """While gradients are scaled, the unscaled ones of earlier passes wait here, or on the masters."""

    def __init__(self) -> None:
        self._release()

    def _release(self) -> None:
        self.phase = Phase.UNSCALED
        self.weights: list[Tensor] = []
        self.masters: list[Tensor] = []
        self.plain: list[Tensor] = []
        self.earlier: list[Tensor | None] = []  #: parallel to `plain`
        self._backup: list[Tensor | None] | None = None  # the delayed gradients as they were on entry
        self._delayed_by: tuple[LossScaler, int, Tensor] | None = None
        self._delayed_versions: list[int] = []

    def _scaled(self) -> list[Tensor]:
        return tensor_lists.present_grads(self.weights + self.plain)

    def still_delayed(self) -> bool:
        """Whether delayed gradients are waiting. If the script has zeroed them, the earlier ones go too."""
        if self.phase is Phase.DELAYED and self._delayed_versions:
            scaled = self._scaled()
            edited = tensor_lists.versions(scaled) != self._delayed_versions
            if not scaled or (edited and not tensor_lists.squared_norms(scaled).any()):
                self._release()
        return self.phase is Phase.DELAYED

    def held_scale(self, scaler: LossScaler) -> Tensor | None:
        """The scale that the next pass has to use. None if any will do."""
        return None

    def discard(self) -> None:
        """The gradients are being zeroed, so what waits here must not come back."""
        if self.phase is Phase.DELAYED:
            self._release()
        self.earlier, self._backup = [None] * len(self.plain), None

    def open(
        self, weights: list[Tensor], masters: list[Tensor], plain: list[Tensor], scaler: LossScaler, scale: Tensor
    ) -> None:
        if self.still_delayed():
            self._resume(scaler, scale)
            known = set(tensor_lists.ids(self.weights + self.plain))
            masters = [master for weight, master in zip(weights, masters, strict=True) if id(weight) not in known]
            weights, plain = ([p for p in params if id(p) not in known] for params in (weights, plain))
        self.earlier = self.earlier + tensor_lists.grads(plain)
        self.weights, self.masters, self.plain = self.weights + weights, self.masters + masters, self.plain + plain
        self.phase = Phase.IN_BLOCK
        tensor_lists.clear_grads(weights + plain)
        if self._delayed_by is not None:
            # Autograd adds to these in place, so a backward that fails half-way could not be taken out again.
            self._backup = [
                None if grad is None else grad.clone() for grad in tensor_lists.grads(self.weights + self.plain)
            ]

    def _resume(self, scaler: LossScaler, scale: Tensor) -> None:
        """Bring delayed gradients to this pass's scale."""
        assert self._delayed_by is not None
        earlier_scaler, revision, earlier_scale = self._delayed_by
        if earlier_scaler is not scaler or revision != scaler.revision:
            ratio = scale / earlier_scale.to(scale.device)
            for grad in self._scaled():
                grad.mul_(ratio.to(grad.device))
            self._delayed_by = scaler, scaler.revision, scale

    def delay(self, scaler: LossScaler, revision: int, scale: Tensor) -> None:
        self._delayed_by = scaler, revision, scale
        self._pause()

    def _pause(self) -> None:
        self.phase, self._backup = Phase.DELAYED, None
        self._delayed_versions = tensor_lists.versions(self._scaled())

    def close(self, scale: Tensor, flag: Tensor, master_grads: MasterGrads | None) -> list[Tensor | None]:
        """Unscale, and add up. Returns the gradients of `weights`, which stay scaled."""
        halves = tensor_lists.grads(self.weights)
        if master_grads is not None and halves:
            master_grads.accumulate(self.masters, halves, scale, flag)
        self._backup = self._delayed_by = None
        grads = tensor_lists.grads(self.plain)
        fresh, targets, earlier = tensor_lists.drop_none_rows(grads, self.plain, self.earlier)
        if fresh and (results := unscale(targets, fresh, earlier, scale, flag)[0]) is not fresh:
            tensor_lists.set_grads(targets, results)
        if len(fresh) < len(grads):
            for param, grad, before in zip(self.plain, grads, self.earlier, strict=True):
                if grad is None and before is not None:
                    tensor_lists.set_grads([param], [before])
        self._release()
        return halves

    def abandon(self) -> None:
        """The block failed: put everything back as it was on entry."""
        if self.phase is not Phase.IN_BLOCK:
            return
        if self._delayed_by is None:
            tensor_lists.clear_grads(self.weights)
            tensor_lists.set_grads(self.plain, self.earlier)
            self._release()
            return
        if self._backup is not None:
            tensor_lists.set_grads(self.weights + self.plain, self._backup)
        self._pause()
