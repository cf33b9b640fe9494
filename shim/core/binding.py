"""Everything that shim keeps for one initialized optimizer."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from torch import Tensor

from shim.core import bulk, optimizer_state, session, updates
from shim.core.alarms import SkipRun
from shim.core.gradients import Gradients, Phase
from shim.core.half_grads import HalfGrads
from shim.core.ledger import Ledger
from shim.core.master_grads import MasterGrads
from shim.core.misuse import BackwardWatch, StrayGrads
from shim.core.policy import Policy
from shim.core.ranks import Ranks
from shim.core.roster import Roster
from shim.core.scaler import Scaler


class Binding:
    """Owned by its optimizer, which it refers to weakly: dropping an optimizer frees its memory at once."""

    roster: Roster
    master_grads: MasterGrads

    def __init__(self, optimizer: Any, policy: Policy, scalers: list[Scaler]) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.policy = policy
        self.scalers = scalers
        self.loss_count = len(scalers)  #: as given to `initialize`
        #: Wrappers, such as LARC or Lookahead, that share the optimizer's parameter groups.
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        #: Proxies that were put round it after `initialize`, and leave the skipping to it.
        self.late_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.gradients = Gradients()
        self.ranks = Ranks()
        self.halves = HalfGrads()
        self.backwards = BackwardWatch()
        self.strays = StrayGrads()
        self.skip_run = SkipRun()
        self.stepping = False
        self._mid_step = False  # a pass has ended since the last step, even if its gradients were zeroed
        self._owed: bool | None = None  # inside `keeping_master_grads`: whether a step has been taken
        self.started = False  #: from the first pass on, edits through `.data` go unseen
        #: Other optimizers with some of these masters, and the ids of those masters.
        self.sharers: weakref.WeakKeyDictionary[Binding, frozenset[int]] = weakref.WeakKeyDictionary()
        #: Ids of shared masters whose gradient this optimizer has used, and has left for the others.
        self.spent: frozenset[int] = frozenset()
        #: Other optimizers with some of these parameters, masters or not, and those parameters.
        self._overlaps: weakref.WeakKeyDictionary[Binding, list[Tensor]] = weakref.WeakKeyDictionary()
        self._enrol(None)
        self.ledger = Ledger(self.roster.device)
        session.add_binding(self)

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def fuses_stock(self) -> bool:
        """Whether our kernels may stand in for torch's own. O0 is the baseline, and stays PyTorch's to the last bit."""
        return session.current.fuse_stock and self.policy.level != "O0"

    def _enrol(self, earlier: Roster | None) -> None:
        if earlier is not None:
            self.master_grads.reveal()
        self.roster = Roster(self.optimizer.param_groups, bool(self.policy.masters))
        self.roster.inherit(earlier, self.started)
        self.halves.visited = True
        self.master_grads = MasterGrads(self.roster.masters)
        self.adopt_state()
        mine = self.roster.ids
        for other in session.current.bindings - {self}:
            if common := [p for p in other.roster.masters + other.roster.direct if id(p) in mine]:
                self._overlaps[other] = other._overlaps[self] = common
                other.master_grads.reveal()
            if shared := frozenset(mine.intersection(bulk.ids(other.roster.masters))):
                self.sharers[other] = other.sharers[self] = shared
        in_use = set(bulk.ids(earlier.masters if earlier else ())).union(*self.sharers.values())
        bulk.clear_grads(master for master in self.roster.masters if id(master) not in in_use)  # a dead optimizer's

    def adopt_state(self) -> None:
        if self.policy.masters:
            optimizer_state.adopt([self.optimizer, *self.wrappers])

    def refresh_groups(self) -> None:
        if not self.roster.matches(self.optimizer.param_groups):
            self.roster.follow()
            self._enrol(self.roster)

    def refresh(self, on_trial: bool = False) -> Roster:
        """Catch up with whatever the script has done to the parameter groups and the weights."""
        self.refresh_groups()
        if self.roster.follow(on_trial=on_trial):
            self.master_grads.reveal()
            self.master_grads = MasterGrads(self.roster.masters)
            updates.forget_state(self.optimizer)
        return self.roster

    def show_masters(self) -> None:
        """The script is about to get the masters, and may hand them to code that reads `.grad` without Python."""
        self.refresh(on_trial=self._mid_step)
        if self.master_grads.hidden:
            self.master_grads.reveal()

    def masters_to_weights(self) -> None:
        """Only a weight that was edited itself outranks its master here, not one that was merely unfrozen."""
        self.refresh_groups()
        self.roster.note_freezing()
        self.refresh().copy_down()

    def start(self) -> Roster:
        """Ahead of a pass. Later edits of weights wait for the step: adversarial training takes them back before it."""
        self.refresh_groups()
        if not self.started or self.roster.has_moved():
            self.refresh()
        if not self.started:
            self.started = True
            self.roster.drop_snapshot()
            if self.ledger.slots.device != self.roster.device:  # the model was moved after `initialize`
                self.ledger = Ledger(self.roster.device)
        return self.roster

    def drop_abandoned_grads(self) -> None:
        """After `model.zero_grad()` with no step since the pass, the masters' gradients are given up as well."""
        if self.gradients.phase is not Phase.UNSCALED:
            return
        if zeroed := self.halves.zeroed(self.roster, note_edits=not self.ranks.replaces_grads()):
            pairs = zip(self.roster.weights, self.roster.masters, strict=True)
            self.master_grads.clear(keep=frozenset(id(master) for weight, master in pairs if id(weight) not in zeroed))

    def meet_ranks(self) -> None:
        self.ranks.join(self.start())
        if self.policy.masters or self.scalers[0].dynamic:
            self.ranks.require_even_inputs()

    def before_pass(self) -> None:
        self.meet_ranks()
        self.drop_spent_grads(before_pass=True)
        self.drop_abandoned_grads()
        if self.gradients.phase is Phase.UNSCALED and not self.ranks.replaces_grads():
            self.halves.before_own_pass(self.roster)
        if not self._overlaps:
            self.master_grads.hide()

    def end_pass(self, scale: Tensor, flag: Tensor) -> None:
        self.ranks.reduce_earlier(self.gradients)  # the block itself may have turned the all-reduce on
        has_all = bulk.same(self.gradients.weights, self.roster.weights)
        halves = self.gradients.close(scale, flag, self.master_grads)
        self.halves.after_own_pass(self.roster, self.master_grads, halves if has_all else None)
        self.ranks.after_unscaling()
        self._mid_step = True

    def copy_down_after_step(self) -> None:
        self.roster.copy_down_after_step(self.master_grads.read(), fused=False)

    @property
    def is_left_out(self) -> bool:
        """Whether nothing has ever unscaled its gradients. With masters, `halves` speaks up."""
        return not (self.started or self._overlaps or self.policy.masters)

    def check_shared_grads(self) -> None:
        """An overflow in another optimizer's pass marks only that one, but has spoilt the gradients of both."""
        if self._overlaps:
            self.check_grads(chain.from_iterable(self._overlaps.values()))

    def check_grads(self, params: Iterable[Tensor]) -> None:
        """Have the next step skipped if these gradients, which no pass of its own has checked, are not finite."""
        if self.scalers[0].dynamic and (grads := bulk.present_grads(params)):
            self.ledger.mark_if_not_finite(grads, self.scalers[0].scale)

    def require_unscaled(self, action: str) -> None:
        if self.gradients.phase is Phase.IN_BLOCK:
            raise RuntimeError(
                f"{action} was called inside amp.scale_loss, where the gradients are still scaled. "
                "Call it after the `with` block."
            )
        if self.gradients.still_delayed():
            raise RuntimeError(
                f"{action} was called after a pass with delay_unscale=True, so the gradients are still scaled. "
                "Give the last pass before it delay_unscale=False."
            )

    def drop_spent_grads(self, before_pass: bool) -> None:
        """Forget shared gradients that this optimizer has used. A new pass also ends those that others have."""
        owners = [self, *self.sharers] if before_pass and self.sharers else [self]
        if spent := frozenset().union(*(owner.spent for owner in owners)):
            stale: list[Tensor] = [master for master in self.roster.masters if id(master) in spent]
            bulk.clear_grads(stale)
            for owner in (self, *self.sharers):
                owner.spent -= frozenset(bulk.ids(stale))

    @contextlib.contextmanager
    def keeping_master_grads(self) -> Iterator[None]:
        """A step inside this leaves the gradients until its end, for hooks and wrappers to read."""
        outer, self._owed = self._owed, False
        try:
            yield
        finally:
            owed, self._owed = self._owed, outer
            if owed:
                self.clear_master_grads_after_step()

    def clear_master_grads_after_step(self) -> None:
        """A shared master keeps its gradient until each of its optimizers has stepped."""
        self._mid_step = False
        if self._owed is not None:
            self._owed = True
            return
        if not self.sharers:
            self.master_grads.clear()
            return
        awaited = frozenset().union(*(common - other.spent for other, common in self.sharers.items()))
        self.master_grads.clear(keep=awaited)
        for other, common in self.sharers.items():
            other.spent -= common - awaited
        self.spent = awaited

    def zero_grad(self, set_to_none: bool, direct_too: bool) -> None:
        """Zero the half and the master gradients, and with `direct_too` all that the optimizer's own method would."""
        self.refresh_groups()
        self.gradients.discard()
        self.halves.forget_pass()
        params = self.roster.weights + (self.roster.direct if direct_too else [])
        if set_to_none:
            bulk.clear_grads(params)
            self.master_grads.clear()
        else:
            bulk.zero_grads(params + (self.roster.masters if bulk.any_present(self.master_grads.read()) else []))
