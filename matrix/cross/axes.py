"""The axes of the cross product, and the training program that one point of it stands for."""

from dataclasses import dataclass, fields
from operator import methodcaller as call

from matrix.harness.program import LEVELS, OPTIMIZERS, Loss, Poison, Setup

ITERATIONS = 4
EVENT_BEFORE = 2  #: the iteration that a mid-run event precedes


@dataclass(frozen=True)
class Topology:
    owners: tuple[tuple[int, ...], ...]  #: for each optimizer, its models
    losses: tuple[Loss, ...]
    take_turns: bool = False  #: zero and step around each loss, instead of around all of them

    @property
    def models(self) -> int:
        return 1 + max(map(max, self.owners))


#: Named for their numbers of models, losses and optimizers. A new entry joins every run.
TOPOLOGIES = {
    "2m2l1o": Topology(((0, 1),), (Loss((0,), (0,)), Loss((1,), (0,)))),
    "3m2l1o": Topology(((0, 1, 2),), (Loss((0, 2), (0,)), Loss((1, 2), (0,)))),
    "2m2l2o": Topology(((0,), (1,)), (Loss((0,), (0,)), Loss((1,), (1,)))),
    "3m2l2o": Topology(((0, 1), (2,)), (Loss((0, 1), (0,)), Loss((2, 1), (0, 1)))),
    # Both optimizers step model 2.
    "3m2l2o_tied": Topology(((0, 2), (1, 2)), (Loss((0, 2), (0, 1)), Loss((1,), (1,)))),
    # The second loss also reaches model 0, whose optimizer it doesn't name: a generator through its discriminator.
    "2m2l2o_gan": Topology(((0,), (1,)), (Loss((0,), (0,)), Loss((1, 0), (1,))), take_turns=True),
    "3m3l3o": Topology(((0,), (1,), (2,)), (Loss((0, 1), (0, 1)), Loss((1, 2), (1, 2)), Loss((2,), (2,)))),
}

#: What each value of the `scale` axis adds to the `Setup`.
SCALES = {
    "default_scale": {},
    "preset_scale": {"first_scales": (4.0, 16.0, 8.0)},
    "growing_scale": {"loss_scale": "dynamic", "first_scales": (4.0, 16.0, 8.0), "window": 3},
    "static_scale": {"loss_scale": 128.0},
}

AXES = {
    "topology": tuple(TOPOLOGIES),
    "level": LEVELS,
    "optimizer": tuple(OPTIMIZERS),
    "kernels": ("extension", "plain"),
    "event": ("no_event", "add_group", "resume", "resume_before_init"),
    "zeroing": ("zero_none", "zero_model", "zero_optimizer"),
    "scalers": ("one_scaler", "scaler_per_loss"),
    "scale": tuple(SCALES),
    "casting": ("cast_by_level", "cast_by_hand"),
    "passes": ("one_pass", "accumulate", "delay_unscale"),
    "clipping": ("no_clip", "torch_clip", "amp_clip"),
    "container": ("list", "dict"),
    "poison": ("clean", "inf", "nan"),
}

#: Where the poison goes. A clean case has None on these axes.
SITE_AXES = {
    "iteration": (0, 1, 2),
    "loss": (0, 1, 2),
    "model": (0, 1, 2),
    "dtype": ("half", "float"),
}


@dataclass(frozen=True)
class Case:
    """One value from each of AXES and SITE_AXES."""

    topology: str
    level: str
    optimizer: str
    kernels: str
    event: str
    zeroing: str
    scalers: str
    scale: str
    casting: str
    passes: str
    clipping: str
    container: str
    poison: str
    iteration: int | None = None
    loss: int | None = None
    model: int | None = None
    dtype: str | None = None

    @property
    def axes(self) -> dict[str, str | int]:
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}

    @property
    def id(self) -> str:
        site = "" if self.poison == "clean" else f"_iter{self.iteration}_loss{self.loss}_model{self.model}_{self.dtype}"
        return "-".join(getattr(self, axis) for axis in AXES) + site

    @property
    def possible(self) -> bool:
        """False where PyTorch rounds a checkpoint into half weights before `initialize` can make masters of it."""
        return not (
            self.event == "resume_before_init" and self.casting == "cast_by_hand" and self.level in ("O2", "O5")
        )

    def setup(self, device: str) -> Setup:
        topology = TOPOLOGIES[self.topology]
        return Setup(
            level=self.level,
            optimizer=self.optimizer,
            models=topology.models + (self.event == "add_group"),
            owners=topology.owners,
            scalers=len(topology.losses) if self.scalers == "scaler_per_loss" else 1,
            by_hand=self.casting == "cast_by_hand",
            container=self.container,
            device=device,
            **SCALES[self.scale],
        )

    def program(self) -> list[call]:
        topology = TOPOLOGIES[self.topology]
        losses, calls = dict(enumerate(topology.losses)), []
        for iteration in range(ITERATIONS):
            if iteration == EVENT_BEFORE and self.event == "add_group":
                calls.append(call("add_group", optimizer=0, model=topology.models))
                losses[0] = losses[0]._replace(models=(*losses[0].models, topology.models))
            elif iteration == EVENT_BEFORE and self.event != "no_event":
                calls.append(call("resume", load_first=self.event == "resume_before_init"))
            for turn in [{index: loss} for index, loss in losses.items()] if topology.take_turns else [losses]:
                calls += self._turn(iteration, turn)
        return calls

    def _turn(self, iteration: int, losses: dict[int, Loss]) -> list[call]:
        optimizers = sorted({optimizer for loss in losses.values() for optimizer in loss.optimizers})
        calls = [call("zero", optimizer=optimizer, how=self.zeroing) for optimizer in optimizers]
        for index, loss in losses.items():
            row, loss_id = 3 * iteration + index, index if self.scalers == "scaler_per_loss" else 0
            poison = None
            if (self.iteration, self.loss) == (iteration, index):
                poison = Poison(self.model, "weight" if self.dtype == "half" else "norm.weight", float(self.poison))
            # The poison goes into the first of two passes, so the second must not make anyone forget it.
            calls.append(call("backward", loss, row, loss_id, delay=self.passes == "delay_unscale", poison=poison))
            if self.passes != "one_pass":
                calls.append(call("backward", loss, row + 5, loss_id))
        if self.clipping != "no_clip":
            calls += [call("clip", optimizer=optimizer, how=self.clipping, max_norm=1.5) for optimizer in optimizers]
        # shim folds clipping into the step unless someone reads the gradients, so half of the time nobody does.
        if self.clipping == "no_clip" or iteration % 2:
            calls.append(call("gradients", optimizers))
        return [*calls, call("step", optimizers), call("state")]


def sites(topology: str, iterations: tuple[int, ...] = SITE_AXES["iteration"]) -> list[dict[str, str | int]]:
    """Every place for a poison: the gradients that a pass makes for the optimizers that it names."""
    shape = TOPOLOGIES[topology]
    return [
        {"iteration": iteration, "loss": index, "model": model, "dtype": dtype}
        for iteration in iterations
        for index, loss in enumerate(shape.losses)
        for model in loss.models
        if any(model in shape.owners[optimizer] for optimizer in loss.optimizers)
        for dtype in SITE_AXES["dtype"]
    ]
