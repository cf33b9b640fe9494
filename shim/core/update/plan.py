"""What one `optimizer.step` has to update, as rows for the kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from shim import kernels
from shim.core import tensor_lists
from shim.core.replicas import shards
from shim.core.update import live_settings as recording
from shim.core.update.state import verify_state
from shim.core.weights.table import Part


class KernelArgs(NamedTuple):
    """The rows of one kernel call."""

    params: list[Tensor]
    grads: list[Tensor]  #: of a sharded parameter, this rank's part
    half_weights: list[Tensor] | None  #: these get the rounded result
    factor: Tensor | None  #: what the gradients have yet to be multiplied by

    @property
    def weights(self) -> list[Tensor]:
        """`params` as the kernels take them."""
        return shards.local(self.params)

    def squared_norms(self) -> Tensor:
        squares = shards.whole(kernels.squared_norms(self.grads), self.params)
        return squares if self.factor is None else squares * self.factor.to(squares.device).square()


@dataclass(frozen=True)
class UpdatePlan:
    """One call of `optimizer.step`."""

    batches: list[list[KernelArgs]]  #: by parameter group
    skip: Tensor | None = None

    @classmethod
    def over(
        cls,
        parts: list[list[Part]],
        skip: Tensor | None = None,
        factor: Tensor | None = None,
        master_grads: Sequence[Tensor | None] = (),
        master_factor: Tensor | None = None,
    ) -> UpdatePlan:
        """Those parameters that have a gradient."""
        of_masters = iter(master_grads)

        def batches(group: list[Part]) -> Iterator[KernelArgs]:
            for params, weights in group:
                if weights is None:
                    grads, params = tensor_lists.drop_none_rows(shards.grads(params), params)
                else:
                    grads, params, weights = tensor_lists.drop_none_rows(
                        list(islice(of_masters, len(params))), params, weights
                    )
                if params:
                    yield KernelArgs(params, grads, weights, factor if weights is None else master_factor)

        return cls([list(batches(group)) for group in parts], skip)

    def each(
        self, optimizer: Optimizer, read: Callable[[dict[str, Any]], Any]
    ) -> Iterator[tuple[dict[str, Any], KernelArgs, Any]]:
        """Every batch, with its group and with the kernel settings that `read` makes of the group."""
        recording.note(optimizer, stepped=True, live=True)
        verify_state(optimizer)
        for group, batches in zip(optimizer.param_groups, self.batches, strict=True):
            if batches:
                settings = recording.settings(lambda group=group: read(group), batches[0].params[0].device)  # type: ignore[misc]
                for batch in batches:
                    yield group, batch, settings
