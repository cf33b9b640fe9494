"""One traced stretch of a forward as Dynamo calls it: eager at first, then in the way that won its contest."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from shim.graphs import gpu, remembered, rewrites
from shim.graphs.budget import Budget
from shim.graphs.capture import Capture, Uncaptured, Usage
from shim.graphs.choosing import Choice, Contest, Way, compile_limit, explain
from shim.graphs.plan import Arenas, Plan
from shim.graphs.program import Program, Unfit
from shim.graphs.replay import Pass
from shim.graphs.report import Report
from shim.graphs.trial import NotFinite, Traits, Trial, traits_of

_CALLS_BEFORE_COMPILING = 4  # by then it shows whether shapes vary, and which outputs get a gradient
_MOST_SHAPES = 256
_MOST_SURPRISES = 3
_ADVANCE = 20.0  # seconds that a region may spend on captures before they have saved any


@dataclass
class Shared:
    """What the regions of one kind of model have in common."""

    report: Report
    budget: Budget = field(default_factory=Budget)
    arenas: Arenas = field(default_factory=Arenas)
    lock: threading.RLock = field(default_factory=threading.RLock)
    model_calls: int = 0
    called: list[Region] = field(default_factory=list)  #: in the present call of the model
    has_news: bool = False  #: a region has settled or given up since the last report


class Region:
    """The callable that Dynamo gets for a graph.

    Attributes:
        choice: How it runs for its usual shape. None until the first contest.
        is_settled: No further contest will come.
        reason: Why it runs eagerly for good, if it does.
        refusals: Why the ways that failed did.
    """

    def __init__(self, module: fx.GraphModule, shared: Shared) -> None:
        self.shared, self._eager = shared, rewrites.with_real_checkpoints(module)
        self.choice: Choice | None = None
        self.is_settled, self.reason, self.last_call = False, "", shared.model_calls
        self.refusals: list[str] = []
        self._direct: Choice | None = None  # the best that serves any shape
        self._plans: dict[Hashable, Plan] = {}
        self._sightings: Counter[Hashable] = Counter()
        self._calls = self._surprises = 0
        self._is_conclusive = True  # no contest so far is likely to end otherwise in the next run
        self._capturing = Budget()
        self._traits: Traits
        self._usage: Usage
        try:
            self._program = Program(module, self._eager)
        except Unfit as error:
            self.give_up(str(error))

    def __call__(self, *args: Any) -> Any:
        shared = self.shared
        shared.called.append(self)
        self.last_call = shared.model_calls
        if not self.reason:
            with shared.lock:
                call = self._begin(args)
            if call is not None:
                return self._program.all_outputs(call.forward(), args)
        return self._eager(*args)

    def give_up(self, reason: str) -> None:
        if not self.reason:
            self.reason, self.is_settled, self.shared.has_news = reason, True, True
            self.release()

    def release(self) -> None:
        """Free the captures. They are made again if they are needed."""
        self._plans.clear()

    def expect(self, usage: Usage) -> None:
        """A backward pass was not the one that its capture had been made for."""
        usage = Usage(usage.outputs, usage.retains or self._usage.retains)
        if usage == self._usage:
            return
        self.release()
        if self.choice is not self._direct:  # Inductor's code serves one usage
            self.choice, self.is_settled = self._direct, bool(self.reason)
        self._usage, self._surprises = usage, self._surprises + 1
        if self._surprises > _MOST_SURPRISES:
            self.give_up("its backward passes keep starting from other results")

    def _begin(self, args: Sequence[Any]) -> Pass | None:
        """The pass that takes this call, holding its arena, or None for an eager call."""
        try:
            plan = self._plan_for(args)
            capture = None if plan is None else self._capture_for(plan, args)
        except NotFinite as error:
            if self._calls > 20:
                self.give_up(str(error))
            return None
        except Exception as error:  # preparing changes nothing, so the eager call is still right
            self.shared.report.detail("preparing failed")
            self.give_up(explain(error))
            return None
        if plan is None or capture is None:
            return None
        saving = plan.choice.eager_seconds - plan.choice.seconds
        self.shared.budget.saved += saving
        self._capturing.saved += saving
        call = capture.arena.holder = Pass(self, capture, self._traits, args, plan.choice.way.fused_attention)
        return call

    def _plan_for(self, args: Sequence[Any]) -> Plan | None:
        shape = self._program.shape_of(args)
        if self.is_settled and shape in self._plans:
            return self._plans[shape]
        if len(self._sightings) > 16 * _MOST_SHAPES:
            self._sightings.clear()
        self._calls += 1
        self._sightings[shape] += 1
        if self._sightings[shape] < 2:
            if self._calls == _MOST_SHAPES and self.choice is None:
                self.give_up("a shape or a number that it computes with is new in every call")
            return None
        if self.choice is None or (not self.is_settled and self._calls >= _CALLS_BEFORE_COMPILING):
            with gpu.exclusive, gpu.random_state(self._program.gpu), self.shared.budget.spending():
                choice = self._choose(args, is_usual=self._sightings[shape] >= 0.7 * self._calls)
            self._plans[shape] = Plan(self._program, choice, self._traits)
        elif shape not in self._plans and self._direct is not None:
            if len(self._plans) >= _MOST_SHAPES:
                del self._plans[next(iter(self._plans))]
            self._plans[shape] = Plan(self._program, self._direct, self._traits)
        return None if self.reason else self._plans.get(shape)

    def _capture_for(self, plan: Plan, args: Sequence[Any]) -> Capture | Uncaptured | None:
        way, shared = plan.choice.way, self.shared
        if not way.captured:
            function, written = plan.choice.function, self._traits.written
            return None if way == Way() else Uncaptured(self._program, function, written, self._usage)
        key = plan.key_for(args, shared.model_calls)
        capture = plan.free_capture(key)
        if capture is None and plan.has_room(key) and self._capturing.allows(_ADVANCE):
            with shared.budget.spending(), self._capturing.spending():
                capture = plan.add_capture(key, args, self._usage, shared.arenas.free(self._program.gpu))
        return capture

    def _choose(self, args: Sequence[Any], is_usual: bool) -> Choice:
        """The first contest is between the quick ways. A second may follow, for Inductor."""
        program, report = self._program, self.shared.report
        self.release()
        program.gpu.release_unused_memory()
        with report.stage("running a batch for reference"):
            reference = rewrites.with_real_checkpoints(program.on_device)
            if self.choice is None:
                self._traits = traits_of(program, reference, args)
                self._usage = Usage(self._traits.final)
            contest = Contest(program, Trial(program, reference, args, self._traits, self._usage), report, self.choice)
        fingerprint = program.fingerprint(args)
        known = remembered.recall(fingerprint)
        if self.choice is None:
            if known is None:
                contest.try_direct()
            elif known != Way():  # Inductor's code serves one shape, so it is never the only way
                contest.attempt(replace(known, inductor=False, captured=known.captured or known.inductor))
            self._direct = contest.best
        limit = compile_limit(program, contest.best) if is_usual and self._usage.outputs else 0
        if known is not None and not known.inductor:
            limit = 0
        if limit and self.choice is not None:
            contest.attempt(replace(known or contest.best.way, captured=True, inductor=True), limit)
        self.is_settled = not limit or self.choice is not None
        self.choice = contest.best
        self.refusals += contest.refusals
        self._is_conclusive &= contest.is_conclusive and not contest.was_disturbed
        if contest.was_disturbed and known is None:
            report.was_disturbed()
        if self.is_settled:
            self.shared.has_news = True
            if self._is_conclusive and is_usual and known is None:
                remembered.remember(fingerprint, self.choice.way)
            if self.choice.way == Way():
                self.give_up(next(iter(self.refusals), "nothing that was tried is faster"))
        return contest.best
