"""The `.grad` of parameters of which some are sharded, on its way through `scale_loss` blocks."""

from __future__ import annotations

from collections.abc import Container

from torch import Tensor

from shim import kernels
from shim.core import tensor_lists
from shim.core.grads.master_grads import MasterGrads
from shim.core.grads.stash import GradStash, Phase
from shim.core.replicas import shards
from shim.core.scaling.scaler import LossScaler
from shim.torch_private.tensors import zero_all


class ShardedStash(GradStash):
    """FSDP holds on to the memory of sharded gradients, and to scaled ones that `.grad` never shows.

    So each stays where it is: its earlier values are copied out and zeroed, not taken away. And delayed passes keep
    the scale of the first, since not all that they have left could be brought to another.
    """

    def __init__(self, sharded_ids: Container[int], overwritten_ids: Container[int]) -> None:
        super().__init__()
        self._sharded_ids, self._overwritten_ids = sharded_ids, overwritten_ids

    def _release(self) -> None:
        super()._release()
        self._sharded: list[Tensor] = []
        self._copies: list[Tensor | None] = []  # of this rank's parts of their earlier gradients

    def held_scale(self, scaler: LossScaler) -> Tensor | None:
        if not self.still_delayed() or self._delayed_by is None:
            return None
        if self._delayed_by[0] is not scaler:
            raise RuntimeError(
                "A sharded model is accumulating scaled gradients, after no_sync or delay_unscale=True, and this pass "
                "has another loss_id. Give all passes the same loss_id until the gradients are reduced and unscaled."
            )
        return self._delayed_by[2]

    def discard(self) -> None:
        super().discard()
        self._copies = [None] * len(self._sharded)

    def open(
        self, weights: list[Tensor], masters: list[Tensor], plain: list[Tensor], scaler: LossScaler, scale: Tensor
    ) -> None:
        if not self.still_delayed():
            sharded = [param for param in plain if id(param) in self._sharded_ids]
            grads = shards.local(tensor_lists.grads(sharded))
            self._copies = [
                None if grad is None or id(param) in self._overwritten_ids else grad.clone()
                for param, grad in zip(sharded, grads, strict=True)
            ]
            self._sharded = sharded
            zero_all(tensor_lists.drop_none_rows(grads)[0])
        super().open(weights, masters, [param for param in plain if id(param) not in self._sharded_ids], scaler, scale)

    def close(self, scale: Tensor, flag: Tensor, master_grads: MasterGrads | None) -> list[Tensor | None]:
        grads, copies = tensor_lists.drop_none_rows(tensor_lists.grads(self._sharded), self._copies)
        if any(tensor_lists.requiring_grad(grads)):
            raise RuntimeError("amp.scale_loss can't unscale sharded gradients made with create_graph=True. Use O4.")
        grads = shards.local(grads)
        kernels.unscale(grads, copies if tensor_lists.any_present(copies) else None, grads, scale, flag)
        return super().close(scale, flag, master_grads)

    def abandon(self) -> None:
        """After delayed passes, the failed one's part can't be told from theirs, and stays."""
        if self.phase is Phase.IN_BLOCK and self._delayed_by is None:
            for grad, copy in zip(shards.local(tensor_lists.grads(self._sharded)), self._copies, strict=True):
                if grad is not None:
                    grad.zero_() if copy is None or copy.shape != grad.shape else grad.copy_(copy)
        super().abandon()
