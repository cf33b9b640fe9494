"""What each call should do, in plain PyTorch on the CPU. Nothing here imports shim, or shares code with it.

Each method answers the `Subject` method of its name, with the observations that the subject must make.
"""

from dataclasses import dataclass

import torch

from matrix.harness import program
from matrix.harness.program import Loss, Poison, Setup, Toy
from matrix.harness.rules import Scale, reference_optimizer

EXACT = 1e-5  #: float32 arithmetic done in another order


@dataclass(frozen=True)
class Near:
    """A tensor of `dtype`, non-finite where `values` are, and elsewhere within `tolerance * max(abs(value), 1)`."""

    values: list[float]
    dtype: torch.dtype
    tolerance: float


def roundoff(dtype: torch.dtype) -> float:
    """The largest relative error of rounding a float32 value to `dtype`."""
    return 0.0 if dtype == torch.float32 else torch.finfo(dtype).eps / 2


class Weight:
    """One parameter of a model."""

    def __init__(self, value: torch.Tensor, dtype: torch.dtype, mastered: bool) -> None:
        self.value = value.to(dtype, copy=True).requires_grad_()
        #: What the optimizers step. Its `.grad` is the true, unscaled gradient.
        self.master = value.float() if mastered and dtype != torch.float32 else self.value
        self.scaled: torch.Tensor | None = None  #: gradient that no exit from `scale_loss` has unscaled yet
        self.given_up = False  #: zeroed through the model, which reaches a master when the next pass starts
        self.drift = 0.0  #: how far steps in half precision may have parted from the same steps on another device

    @property
    def mastered(self) -> bool:
        return self.master is not self.value

    def add_gradient(self, gradient: torch.Tensor) -> None:
        earlier = 0.0 if self.master.grad is None else self.master.grad.float()
        self.master.grad = (earlier + gradient.float()).to(self.master.dtype)

    def allow_for_step(self, before: torch.Tensor) -> None:
        """One unit in the last place of the weight and one of the update: a CPU rounds both, a GPU only their sum."""
        after = self.master.detach()
        size = (after.abs() + (after - before).abs()).nan_to_num(0, 0).max().item()
        self.drift += torch.finfo(after.dtype).eps * max(size, 1)

    @torch.no_grad()
    def assign(self, value: torch.Tensor) -> None:
        self.master.copy_(value)
        self.value.copy_(value)


class Oracle:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.masters = setup.level in ("O2", "O5")
        weight_dtype = setup.half if setup.by_hand or setup.level in ("O2", "O3", "O5") else torch.float32
        gain_dtype = setup.half if setup.level == "O3" and not setup.by_hand else torch.float32
        self.linear_dtype = setup.half if setup.level in ("O1", "O4") else weight_dtype
        self.models = []
        for index in range(setup.models):
            weight, gain = program.weights(index)
            weight = weight.to(setup.half) if setup.by_hand else weight
            self.models.append([Weight(weight, weight_dtype, self.masters), Weight(gain, gain_dtype, self.masters)])

        scale = setup.loss_scale or ("dynamic" if setup.level in ("O1", "O2") else 1.0)
        self.scales = [Scale(scale, setup.window) for _ in range(setup.scalers)]
        for scaler, first in zip(self.scales, setup.first_scales, strict=False):
            scaler.value = first

        self.owned = [list(models) for models in setup.owners]
        self.optimizers = [reference_optimizer(setup.optimizer, [*map(self._group, models)]) for models in self.owned]
        self.must_skip: set[int] = set()
        self.tolerance = EXACT  #: grows once a norm has been taken of half gradients

    def _group(self, model: int) -> dict:
        return {"params": [weight.master for weight in self.models[model]], **program.group_options(model)}

    def _weights(self, models) -> list[Weight]:
        return [weight for model in models for weight in self.models[model]]

    def _stepped_by(self, optimizers) -> list[Weight]:
        return self._weights({model for optimizer in optimizers for model in self.owned[optimizer]})

    def _near(self, tensor: torch.Tensor | None, slack: float = 0.0, dtype: torch.dtype | None = None) -> Near | None:
        if tensor is None:
            return None
        return Near(tensor.flatten().tolist(), dtype or tensor.dtype, self.tolerance + slack)

    def idle(self, loss_id: int) -> bool:
        """Whether `scale_loss` has nothing to do, so that a pass is plain PyTorch."""
        scale = self.scales[loss_id]
        return not (self.masters or scale.dynamic or scale.value != 1)

    def backward(
        self, loss: Loss, row: int, loss_id: int, delay: bool = False, poison: Poison | None = None, fail: bool = False
    ) -> dict:
        for weight in self._weights(range(len(self.models))):
            if weight.given_up:
                weight.master.grad, weight.given_up = None, False
        scale, total, size = self.scales[loss_id], 0.0, 0.0
        for model in loss.models:
            x, (weight, gain) = program.batch(row, model, "cpu"), (each.value for each in self.models[model])
            total = total + program.output(x, weight.to(self.linear_dtype), gain)
            size += program.output(x.abs(), weight.detach().float().abs(), gain.detach().abs()).item()
        drift = max(weight.drift for weight in self._weights(loss.models))
        slack = size * (self.tolerance + drift + 4 * roundoff(self.linear_dtype))
        seen = {"loss": self._near(total, slack), "scale of the loss": self._near(torch.tensor(scale.value))}
        if fail and not self.idle(loss_id):
            return seen

        trained = [weight for weight in self._weights(loss.models) if weight.value.requires_grad]
        gradients = torch.autograd.grad(total * scale.value, [weight.value for weight in trained]) if trained else ()
        for weight, gradient in zip(trained, gradients, strict=True):
            if weight in self._stepped_by(loss.optimizers):
                weight.scaled = gradient if weight.scaled is None else weight.scaled + gradient
            elif not weight.mastered:
                weight.add_gradient(gradient)  # nobody was asked to unscale it
        if poison:
            self.models[poison.model][Toy.NAMES.index(poison.name)].scaled.view(-1)[0] = poison.value
        if not delay or self.idle(loss_id):
            self._unscale(loss.optimizers, loss_id, finite_loss=bool(total.isfinite()))
        return seen

    def _unscale(self, optimizers: tuple[int, ...], loss_id: int, finite_loss: bool) -> None:
        scale, overflow = self.scales[loss_id], False
        for weight in self._stepped_by(optimizers):
            if weight.scaled is not None:
                overflow |= not weight.scaled.isfinite().all()
                weight.add_gradient(weight.scaled.float() / scale.value)
                weight.scaled = None
        if not self.idle(loss_id) and scale.update(overflow, finite_loss):
            self.must_skip.update(optimizers)

    def zero(self, optimizer: int, how: str) -> dict:
        for weight in self._weights(self.owned[optimizer]):
            weight.scaled = None
            weight.given_up = weight.mastered and how in ("zero_none", "zero_model")
            if weight.given_up:
                continue
            in_place = how == "zero_in_place" or (how == "zero_optimizer" and "FusedSGD" in self.setup.optimizer)
            if in_place and weight.master.grad is not None:
                weight.master.grad.zero_()
            else:
                weight.master.grad = None
        return {}

    def zeroed_too_late(self, optimizers: list[int]) -> bool:
        """Whether a step now would apply gradients that were zeroed through the model, which earns a warning."""
        return any(weight.given_up and weight.master.grad is not None for weight in self._stepped_by(optimizers))

    def clip(self, optimizer: int, how: str, max_norm: float) -> dict:
        masters = [weight.master for weight in self._weights(self.owned[optimizer]) if weight.master.grad is not None]
        self.tolerance = max([self.tolerance, *(4 * roundoff(master.dtype) for master in masters)])
        return {"norm": self._near(torch.nn.utils.clip_grad_norm_(masters, max_norm).float())}

    def gradients(self, optimizers: list[int]) -> dict:
        return {
            f"optimizer {optimizer}, gradient {index}": self._near(weight.master.grad)
            for optimizer in optimizers
            for index, weight in enumerate(self._weights(self.owned[optimizer]))
        }

    def step(self, optimizers: list[int]) -> dict:
        seen = {}
        for optimizer in optimizers:
            skipped = optimizer in self.must_skip or self._shares_an_overflow(optimizer)
            seen[f"optimizer {optimizer} skipped"] = skipped
            self.must_skip.discard(optimizer)
            if not skipped:
                weights = self._stepped_by([optimizer])
                halves = {each: each.master.detach().clone() for each in weights if each.master.dtype != torch.float32}
                self.optimizers[optimizer].step()
                for weight, before in halves.items():
                    weight.allow_for_step(before)
        for weight in self._stepped_by(optimizers):  # only now, since two optimizers may share a master
            if weight.mastered:
                weight.assign(weight.master)
                weight.master.grad = None
        return seen

    def _shares_an_overflow(self, optimizer: int) -> bool:
        """Another optimizer's pass or clipping may have spoilt a gradient that this one would apply too."""
        others = {model for other, models in enumerate(self.owned) if other != optimizer for model in models}
        gradients = (weight.master.grad for weight in self._weights(others.intersection(self.owned[optimizer])))
        return self.scales[0].dynamic and any(each is not None and not each.isfinite().all() for each in gradients)

    def state(self) -> dict:
        seen: dict = {"scales and clean passes": [(scale.value, scale.clean) for scale in self.scales]}
        for index, model in enumerate(self.models):
            for name, weight in zip(Toy.NAMES, model, strict=True):
                dtype = weight.value.dtype
                slack = roundoff(dtype) if weight.mastered else weight.drift
                seen[f"model {index}, {name}"] = self._near(weight.master, slack, dtype)
        for optimizer, models in enumerate(self.owned):
            for index, weight in enumerate(self._weights(models)):
                seen[f"optimizer {optimizer}, master {index}"] = self._near(weight.master, weight.drift)
        return seen

    def add_group(self, optimizer: int, model: int) -> dict:
        self.owned[optimizer].append(model)
        self.optimizers[optimizer].add_param_group(self._group(model))
        return {}

    def scale_lr(self, optimizer: int, factor: float) -> dict:
        for group in self.optimizers[optimizer].param_groups:
            group["lr"] *= factor
        return {}

    def train(self, model: int, name: str, on: bool) -> dict:
        self.models[model][Toy.NAMES.index(name)].value.requires_grad_(on)
        return {}

    def edit(self, model: int, seed: int, how: str) -> dict:
        for weight, value in zip(self.models[model], program.weights(seed), strict=True):
            if how in ("edit_in_place", "edit_data"):  # an element that the edit leaves as it was keeps its master
                value = value.to(weight.value.dtype)
                value = torch.where(value == weight.value, weight.master, value)
            weight.assign(value)
        return {}

    def resume(self, load_first: bool) -> dict:
        """A checkpoint holds everything but gradients, and the skips that they had earned."""
        self.must_skip.clear()
        for weight in self._weights(range(len(self.models))):
            weight.master.grad = weight.scaled = None
        return {}
