"""Call forms that `torch.utils.data` has dropped."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import Sampler


def sampler(init: Any, used: Callable[[], None], self: Any, /, *args: Any, **kwargs: Any) -> None:
    """Today's Sampler has no `__init__`, so the call goes on to a subclass's other bases."""
    following = super(Sampler, self).__init__
    if init is not object.__init__:
        init(self, *args, **kwargs)
    elif getattr(following, "__objclass__", None) is object and len(args) + ("data_source" in kwargs) == 1:
        used()
    else:
        following(*args, **kwargs)


def loader(init: Any, *args: Any, prefetch_factor: Any, **kwargs: Any) -> Any:
    return init(*args, **kwargs) if prefetch_factor == 2 and not kwargs.get("num_workers") else NotImplemented
