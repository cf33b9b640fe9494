"""Which calls of a model go through Dynamo, whose guards then pick the regions that are right for the call."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from shim.core.model.forward import Forward
from shim.core.nested.walk import map_tensors
from shim.graphs import gpu
from shim.graphs.gate import Gate
from shim.graphs.program import nodes_of
from shim.graphs.region import Region, Shared
from shim.graphs.report import Report
from shim.torch_private import compiler

_FREE_TRACES = 4  # training calls that may trace before anything has been saved
_CALLS_TO_SETTLE = 4
_CALLS_TO_HABIT = 2
_IDLE_CALLS = 2000  # after which a region's captures make way for a new trace's


@dataclass
class Habit:
    """The regions that the last calls went through. While that holds, Dynamo need not be set up for tracing."""

    regions: list[Region]
    repeats: int = 0


def _enter(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward.run(*args, **kwargs)


class Tracer:
    """The traces of one kind of model. A model that is built again, as DARTS does for each batch, shares them."""

    _serial = itertools.count()

    def __init__(self, name: str) -> None:
        self.report = Report(name)
        shared = self._shared = Shared(self.report)
        regions: list[Region] = []
        self._regions, self._gate, self._traces = regions, Gate(), 0
        self._habits: dict[Hashable, Habit] = {}
        self._reported: set[Region] = set()
        self._spent_at_report, self._waited = 0.0, 0

        def back_end(module: fx.GraphModule, _: Any) -> Callable[..., Any]:
            if any(map(compiler.misreads, nodes_of(module))):  # that function runs eagerly, and its callees are traced
                raise NotImplementedError("a tensor is made from a size, as by torch.FloatTensor(x.size())")
            regions.append(Region(module, shared))
            return regions[-1].__call__

        # Dynamo files its traces, and what it has seen vary, under a function's code and name.
        entry = types.FunctionType(_enter.__code__.replace(co_name=f"enter_{next(self._serial)}"), globals())
        self._tracing = torch.compile(entry, backend=back_end)
        self._not_tracing = compiler.without_new_traces(entry)
        weakref.finalize(self, _release, regions).atexit = False  # Dynamo never lets go of a back end
        _Watch.install()

    def __call__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        for value in (*args, *kwargs.values()):
            map_tensors(value, lambda tensor: tensors.append(tensor) or tensor)  # type: ignore[func-returns-value]
        learns = torch.is_grad_enabled()
        mode = learns, forward.attributes["training"], *[tensor.requires_grad for tensor in tensors]
        shapes = tuple([() if tensor.is_nested else tensor.shape for tensor in tensors])
        shared = self._shared
        if not self._gate.admits(mode, shapes):
            return forward.run(*args, **kwargs)

        for place, dim in self._gate.varying:
            compiler.leave_size_free(tensors[place], dim)
        may_trace = (learns and self._traces < _FREE_TRACES) or shared.budget.allows()
        habit = self._habits.get(mode)
        shared.model_calls += 1
        called, known = shared.called, len(self._regions)
        called.clear()
        if habit is not None and habit.repeats > _CALLS_TO_HABIT and not shared.has_news:
            output = self._not_tracing(forward, args, kwargs)  # it saves a small model a tenth of its forward
            if called != habit.regions:
                del self._habits[mode]
            return output
        outer, _watch.shared = _watch.shared, shared
        try:
            with compiler.tracing_settings():
                output = (self._tracing if may_trace else self._not_tracing)(forward, args, kwargs)
        finally:
            _watch.shared = outer
        if habit is not None and called == habit.regions and all(region.is_settled for region in called):
            habit.repeats += bool(called)
        else:
            self._habits[mode] = Habit(list(called))
        if len(self._regions) > known:
            self._traces += 1
            _release([region for region in self._regions if region.last_call < shared.model_calls - _IDLE_CALLS])
        if all(region.reason for region in called) and (called or may_trace):
            self._gate.close(mode, shapes)
            reasons = [region.reason for region in called] or ["Dynamo could not trace it"]
            self.report.runs_eagerly(reasons[0], "" if learns else "without gradients, ")
        elif not called and learns:
            self.report.runs_eagerly("it keeps changing faster than tracing it again would pay", "at times, ")
        elif shared.has_news and self._has_settled(called):
            self._tell(list(dict.fromkeys(called)))
        return output

    def _has_settled(self, regions: list[Region]) -> bool:
        """A piece that only some calls reach may take long to settle, and is not waited for."""
        self._waited += 1
        return self._waited > _CALLS_TO_SETTLE or all(region.is_settled for region in regions)

    def _tell(self, regions: list[Region]) -> None:
        shared = self._shared
        shared.has_news, self._waited = False, 0
        refused = [f"one piece runs eagerly, because {region.reason}" for region in regions if region.reason][:1]
        sped_up = [region for region in regions if region.is_settled and not region.reason]
        if self._reported >= {*sped_up}:
            return
        choices = [region.choice for region in shared.called if region.choice is not None]
        chosen = [region.choice for region in sped_up if region.choice is not None]
        ways = str(max(chosen, key=lambda choice: choice.eager_seconds - choice.seconds).way)
        ways += f" (pieces sped up: {len(sped_up)} of {len(regions)})" if len(regions) > 1 else ""
        ways += "" if torch.is_grad_enabled() else " when it needs no gradients"
        seconds = sum(c.seconds if c in chosen else c.eager_seconds for c in choices)
        remarks = [refusal for region in sped_up for refusal in region.refusals][:1] + refused
        remarks += ["dropout masks may differ from an eager run's"] * any(c.way.fused_attention for c in chosen)
        spent = shared.budget.spent - self._spent_at_report
        self.report.chose(ways, seconds, sum(choice.eager_seconds for choice in choices), spent, remarks)
        self._reported.update(sped_up)
        self._spent_at_report = shared.budget.spent


def _release(regions: list[Region]) -> None:
    for region in regions:
        region.release()


class _Watch(threading.local):
    """Times Dynamo's work on our models, and keeps its complaints about them out of the script's output."""

    def __init__(self) -> None:
        self.shared: Shared | None = None
        self._stage = contextlib.ExitStack()

    @staticmethod
    def install() -> None:
        warnings.filterwarnings("ignore", module=r"torch\.(_dynamo|_inductor|_functorch|_subclasses)")
        compiler.on_tracing(_watch.began, _watch.ended)
        for name in [name for name in logging.root.manager.loggerDict if name.partition(".")[0] == "torch"]:
            for handler in logging.getLogger(name).handlers:
                handler.addFilter(_watch.lets_pass)

    def began(self, *_: object) -> None:
        if self.shared is not None and not self.shared.budget.is_spending:
            self._stage.enter_context(compiler.real_random())
            self._stage.enter_context(gpu.no_collection())
            self._stage.enter_context(self.shared.budget.spending())
            self._stage.enter_context(self.shared.report.stage("tracing its forward"))

    def ended(self, *_: object) -> None:
        self._stage.close()

    def lets_pass(self, record: logging.LogRecord) -> bool:
        if self.shared is None or record.levelno < logging.WARNING:
            return True
        self.shared.report.detail(record.getMessage())
        return False


_watch = _Watch()
