"""Apex's private names that public code relies on, as thin views of the core. Nothing in shim reads them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shim.core import casts, session
from shim.core.loop import methods, restore, upkeep
from shim.core.loop.record import OptimizerRecord, wrapper_chain
from shim.core.policy import Policy
from shim.core.scaling.scaler import LossScaler as CoreScaler


def _alias(holder: str, name: str) -> Any:
    """A property that reads and writes `self.<holder>.<name>`."""
    return property(
        lambda self: getattr(getattr(self, holder), name),
        lambda self, value: setattr(getattr(self, holder), name, value),
    )


class Handle:
    """What `amp.init` returns."""

    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled

    def is_active(self) -> bool:
        return self._enabled and casts.active()

    def _deactivate(self) -> None:
        if self._enabled:
            restore.restore_torch()

    def _disable_casts(self) -> contextlib.AbstractContextManager[None]:
        return casts.suspended()

    def _clear_cache(self) -> None:
        torch.clear_autocast_cache()

    @contextlib.contextmanager
    def scale_loss(self, loss: Tensor, optimizer: Any) -> Iterator[Tensor]:
        if self._enabled:
            raise RuntimeError("handle.scale_loss was withdrawn by Apex. Use amp.initialize and amp.scale_loss.")
        yield loss


class Properties:
    """A policy under Apex's names."""

    def __init__(self, policy: Policy, enabled: bool) -> None:
        self.options = {
            "enabled": enabled,
            "opt_level": policy.level if enabled else None,
            "cast_model_type": policy.model_dtype if enabled else None,
            "patch_torch_functions": policy.casts,
            "keep_batchnorm_fp32": policy.keep_batchnorm,
            "master_weights": policy.masters,
            "loss_scale": policy.loss_scale,
        }
        vars(self).update(self.options)


class LossScaler:
    _loss_scale = _alias("_scaler", "value")
    _unskipped = _alias("_scaler", "clean_passes")
    _overflow_buf = _alias("_scaler", "overflow")

    def __init__(self, scaler: CoreScaler) -> None:
        self._scaler = scaler
        self.dynamic = scaler.dynamic

    def loss_scale(self) -> float:
        return self._scaler.value

    @property
    def _scale_seq_len(self) -> int:
        return self._scaler.settings.window

    @_scale_seq_len.setter
    def _scale_seq_len(self, window: int) -> None:
        self._scaler.settings = self._scaler.settings._replace(window=int(min(window, 2**31 - 1)))

    @property
    def _max_loss_scale(self) -> float:
        return self._scaler.settings.ceiling

    @property
    def _min_loss_scale(self) -> float | None:
        return self._scaler.scaling.minimum

    @property
    def _has_overflow(self) -> bool:
        return self.dynamic and bool(self._scaler.overflow)

    @_has_overflow.setter
    def _has_overflow(self, overflow: bool) -> None:
        self._scaler.overflow.fill_(int(overflow))

    def clear_overflow_state(self) -> None:
        self._has_overflow = False

    def update_scale(self) -> bool:
        """Move the scale by `_overflow_buf`. Whether to skip the step is returned, and left to the caller."""
        self._scaler.update()
        return self._has_overflow


class AmpState:
    verbosity = _alias("_session", "verbosity")
    hard_override = _alias("_session", "lenient")
    allow_incoming_model_not_fp32 = _alias("_session", "allow_half_models")

    def __init__(self) -> None:
        self._session = session.current
        self._views: list[LossScaler] = []
        self.handle = Handle()

    def _require(self, name: str) -> Policy:
        if self._session.policy is None:
            raise AttributeError(f"_amp_state has no {name} before amp.initialize")
        return self._session.policy

    @property
    def opt_properties(self) -> Properties:
        return Properties(self._require("opt_properties"), self._session.enabled)

    @property
    def loss_scalers(self) -> list[LossScaler]:
        self._require("loss_scalers")
        if [view._scaler for view in self._views] != self._session.scalers:
            self._views = list(map(LossScaler, self._session.scalers))
        return self._views


_amp_state = AmpState()


class Stash:
    """`optimizer._amp_stash`."""

    def __init__(self, record: OptimizerRecord) -> None:
        self._record = record
        self.lazy_init_called = True  # masters exist from `initialize` on

    @property
    def already_patched(self) -> bool:
        return self._record.skips.skip_pending()

    @property
    def all_fp16_params(self) -> list[Tensor]:
        table = upkeep.follow_edits(self._record)
        return table.weights + [param for param in table.plain if param.element_size() == 2]

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        return list(upkeep.follow_edits(self._record).masters)

    @property
    def all_fp32_from_fp32_params(self) -> list[Tensor]:
        return [param for param in upkeep.follow_edits(self._record).plain if param.dtype == torch.float32]

    all_fp32_params = all_fp32_from_fp32_params

    def _settle(self) -> None:
        upkeep.follow_edits(self._record)


def add_private_names(optimizer: Any, record: OptimizerRecord) -> None:
    layers = wrapper_chain(optimizer)
    stash = vars(layers[-1]).get("_amp_stash") or Stash(record)
    for layer in layers:
        methods.put(layer, "_amp_stash", stash)
        methods.put(layer, "_lazy_init_maybe_master_weights", stash._settle)
        methods.put(layer, "_amp_lazy_init", stash._settle)
        methods.put(layer, "_master_params_to_model_params", partial(upkeep.masters_to_weights, record))
