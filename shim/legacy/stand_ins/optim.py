"""Arguments that optimizers and schedulers no longer take."""

from __future__ import annotations

import inspect
from typing import Any

#: Old transformers compares each warning with this, to hide one that torch no longer gives.
SAVE_STATE_WARNING = "Save and load the optimizer's state along with the scheduler's."


def float_betas(init: Any, optimizer: Any, params: Any, lr: Any = 1e-3, betas: Any = (), *args: Any, **kw: Any) -> Any:
    if not any(isinstance(beta, int) for beta in betas):
        return NotImplemented
    return init(optimizer, params, lr, tuple(map(float, betas)), *args, **kw)


def early_verbose(init: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """ReduceLROnPlateau had `verbose` where `threshold` is today."""
    if len(args) < 5 or not isinstance(args[4], bool):
        return NotImplemented
    scheduler.verbose = args[4]
    return init(scheduler, *args[:4], *args[5:], **kwargs)


def verbose(init: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    if "verbose" in kwargs:
        scheduler.verbose = kwargs.pop("verbose")
        return init(scheduler, *args, **kwargs)
    if init.__qualname__ == "ReduceLROnPlateau.__init__" and len(args) > 4 and isinstance(args[4], bool):
        return early_verbose(init, scheduler, *args, **kwargs)
    if len(args) == len(inspect.signature(init).parameters):  # one too many, since the count includes `self`
        scheduler.verbose = args[-1]
        return init(scheduler, *args[:-1], **kwargs)
    return NotImplemented


def print_lr(scheduler: Any, is_verbose: bool, group: Any, lr: float, epoch: Any = None) -> None:
    if is_verbose:
        print(f"{'' if epoch is None else f'Epoch {epoch}: '}Adjusting learning rate of group {group} to {lr:.4e}.")
