"""Other libraries' optimizers whose own `step` was found to do what one of our kernels does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.optim import Optimizer

from shim.core.update import rules
from shim.core.update.plan import UpdatePlan

Update = Callable[[Optimizer, UpdatePlan], None]
_ATTRIBUTE = "_shim_adoption"


class _Adoption(NamedTuple):
    step: Callable[..., Any]  #: the class's, as it was when it was judged
    update: Update


def adopt(optimizer: Optimizer, update: Update) -> None:
    """From now on `update` stands in for the `step` of this instance, wherever our kernels take its tensors."""
    if _ATTRIBUTE not in vars(optimizer):
        optimizer.register_state_dict_post_hook(_export, prepend=True)
    vars(optimizer)[_ATTRIBUTE] = _Adoption(type(optimizer).step, update)


def stands_for(optimizer: Any, step: Callable[..., Any]) -> bool:
    """Whether this is the very `step` that was adopted. A later patch of the class or the instance is not."""
    adoption = vars(optimizer).get(_ATTRIBUTE)
    return adoption is not None and adoption.step is step


def update_of(optimizer: Any) -> Update | None:
    adoption = vars(optimizer).get(_ATTRIBUTE)
    return None if adoption is None else adoption.update


def _export(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    rules.export_step_counts(saved)
