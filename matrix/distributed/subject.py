"""One rank of a scenario, run through shim. Each rank has its own seed and data."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as TorchDDP

import shim as amp
from matrix.distributed.scenario import FIRST_SCALE, OPTIONS, Net, batch, loss_of, snapshot
from shim.parallel import DistributedDataParallel as ApexDDP


def wrap(model, scenario):
    torch_ddp = functools.partial(TorchDDP, find_unused_parameters=bool(scenario.side))
    return {
        "apex": functools.partial(ApexDDP, message_size=10),  # several buckets
        "apex_delayed": functools.partial(ApexDDP, delay_allreduce=True),
        "apex_sum": functools.partial(ApexDDP, gradient_average=False),
        "apex_fp32": functools.partial(ApexDDP, allreduce_always_fp32=True, gradient_predivide_factor=4.0),
        "torch": torch_ddp,
        "torch_views": functools.partial(torch_ddp, gradient_as_bucket_view=True),
    }[scenario.wrapper](model)


def make_optimizer(kind, parameters):
    if kind == "FusedSGD":
        return amp.optimizers.FusedSGD(parameters, materialize_master_grads=False, **OPTIONS["SGD"])
    if kind == "FusedAdam":
        return amp.optimizers.FusedAdam(parameters, **OPTIONS["AdamW"])
    return getattr(torch.optim, kind)(parameters, **{"weight_decay": 0.0, **OPTIONS[kind]})


class Subject:
    def __init__(self, device, scenario, seed=0):
        self.device, self.scenario, self.rank = device, scenario, dist.get_rank()
        model = Net(seed + self.rank, branches=bool(scenario.side)).to(device)
        optimizer = make_optimizer(scenario.optimizer, model.parameters())
        if scenario.wrap_first:
            model = wrap(model, scenario)
        model, self.optimizer = amp.initialize(
            model, optimizer, opt_level=scenario.level, max_loss_scale=FIRST_SCALE, verbosity=0
        )
        self.model = model if scenario.wrap_first else wrap(model, scenario)

    def step(self, step):
        self.optimizer.zero_grad(set_to_none=not self.scenario.zero_in_place)
        for micro in range(self.scenario.passes):
            self.accumulate(step, micro)
        grads = snapshot(p.grad for p in amp.master_params(self.optimizer))
        self.optimizer.step()
        status = amp.status(self.optimizer)
        return {
            "grads": grads,
            "masters": snapshot(amp.master_params(self.optimizer)),
            "weights": snapshot(self.model.parameters()),
            "scale": status.loss_scale,
            "skipped": status.last_step_skipped,
        }

    def accumulate(self, step, micro):
        """`quiet` is no_sync or disable, around the whole pass or the part that a suffix names.

        With "toggle", the switch is set inside each scale_loss block and left there.
        """
        scenario = self.scenario
        last = micro == scenario.passes - 1
        faulty = scenario.overflows(step) and micro == scenario.overflow_at and self.rank == dist.get_world_size() - 1
        switch, _, span = ("" if last else scenario.quiet or "").partition("+")
        quiet = {"no_sync": self.model.no_sync, "disable": self.disabled}.get(switch, contextlib.nullcontext)
        x, target = (tensor.to(self.device) for tensor in batch(step, micro, self.rank))

        def during(part):
            return quiet() if span == part else contextlib.nullcontext()

        with during(""):
            with during("forward"):
                loss = loss_of(self.model(x, scenario.uses_side(micro, self.rank)), target) / scenario.passes
            if faulty and scenario.overflow == "loss":
                loss = loss * 1e38
            delay = scenario.delay_unscale and not last
            with during("backward"), amp.scale_loss(loss, self.optimizer, delay_unscale=delay) as scaled:
                if scenario.quiet == "toggle":
                    self.model.enable_allreduce() if last else self.model.disable_allreduce()
                with during("inside"):
                    scaled.backward()
                if faulty and scenario.overflow == "gradient":
                    self.model.module.head.weight.grad[0, 0] = float("nan")

    @contextlib.contextmanager
    def disabled(self):
        self.model.disable_allreduce()
        yield
        self.model.enable_allreduce()


def train(device, scenario, steps):
    subject = Subject(device, scenario)
    return [subject.step(step) for step in range(steps)]
