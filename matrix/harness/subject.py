"""Each call, made as a script would make it with shim. Every method returns what it saw, by label.

Tensors are copied where they lie and read later, so that watching a GPU doesn't synchronize with it.
"""

import contextlib
import io

import torch

import shim as amp
from matrix.harness import program
from matrix.harness.program import OPTIMIZERS, Loss, Poison, Setup, Toy
from shim.core.loop import restore
from shim.torch_private.versions import casting_loaded_state


class AbandonedBatchError(Exception):
    """Stands for running out of memory in the middle of a backward pass."""


def _copy(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.detach().clone()


class Subject:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.owned = [list(models) for models in setup.owners]
        self._build()
        self._initialize()
        for scaler, first in zip(amp._amp_state.loss_scalers, setup.first_scales, strict=False):
            scaler._loss_scale = first

    def _build(self) -> None:
        setup = self.setup
        self.models = [Toy(index).to(setup.device) for index in range(setup.models)]
        if setup.by_hand:
            for model in self.models:
                model.weight.data = model.weight.data.to(setup.half)
        name = setup.optimizer.partition("_")[0]
        kind = getattr(amp.optimizers if name.startswith("Fused") else torch.optim, name)
        self.optimizers = [
            kind([self._group(model) for model in models], lr=1.0, **OPTIMIZERS[setup.optimizer])
            for models in self.owned
        ]

    def _initialize(self) -> None:
        setup, given = self.setup, (self.models, self.optimizers)
        if setup.container == "dict":
            given = tuple({f"key{-index}": each for index, each in enumerate(things)} for things in given)
        amp._amp_state.allow_incoming_model_not_fp32 = setup.by_hand
        try:
            returned = amp.initialize(
                *given,
                opt_level=setup.level,
                cast_model_type=False if setup.by_hand else None,
                loss_scale=setup.loss_scale,
                num_losses=setup.scalers,
                verbosity=0,
            )
        finally:
            amp._amp_state.allow_incoming_model_not_fp32 = False
        assert tuple(returned) == given, "initialize must return what it was given, in the same containers"
        if setup.window != Setup.window:
            for scaler in amp._amp_state.loss_scalers:
                scaler._scale_seq_len = setup.window

    def _group(self, model: int) -> dict:
        return {"params": list(self.models[model].parameters()), **program.group_options(model)}

    def backward(
        self, loss: Loss, row: int, loss_id: int, delay: bool = False, poison: Poison | None = None, fail: bool = False
    ) -> dict:
        total = sum(self.models[model](program.batch(row, model, self.setup.device)) for model in loss.models)
        optimizers = [self.optimizers[optimizer] for optimizer in loss.optimizers]
        # The gradient of `one` is the scale, whatever the loss is, and lets a frozen model run backward.
        one = torch.ones((), device=self.setup.device, requires_grad=True)
        with (
            contextlib.suppress(AbandonedBatchError),
            amp.scale_loss(
                total + one, optimizers[0] if len(optimizers) == 1 else optimizers, loss_id=loss_id, delay_unscale=delay
            ) as scaled,
        ):
            scaled.backward()
            if poison:
                self.models[poison.model].get_parameter(poison.name).grad.view(-1)[:1].fill_(poison.value)
            if fail:
                raise AbandonedBatchError
        return {"loss": total.detach(), "scale of the loss": one.grad}

    def zero(self, optimizer: int, how: str) -> dict:
        if how == "zero_optimizer":
            self.optimizers[optimizer].zero_grad()
        elif how == "zero_in_place":
            self.optimizers[optimizer].zero_grad(set_to_none=False)
        for model in self.owned[optimizer]:
            if how == "zero_model":
                self.models[model].zero_grad()
            elif how == "zero_none":
                for parameter in self.models[model].parameters():
                    parameter.grad = None
        return {}

    def clip(self, optimizer: int, how: str, max_norm: float) -> dict:
        if how == "amp_clip":
            norm = amp.clip_grad_norm_(self.optimizers[optimizer], max_norm)
        else:
            norm = torch.nn.utils.clip_grad_norm_(amp.master_params(self.optimizers[optimizer]), max_norm)
        return {"norm": norm.float()}  # not copied: a later call must leave it alone

    def gradients(self, optimizers: list[int]) -> dict:
        return {
            f"optimizer {optimizer}, gradient {index}": _copy(master.grad)
            for optimizer in optimizers
            for index, master in enumerate(amp.master_params(self.optimizers[optimizer]))
        }

    def step(self, optimizers: list[int]) -> dict:
        for optimizer in optimizers:
            self.optimizers[optimizer].step()
        return {f"optimizer {each} skipped": amp.status(self.optimizers[each]).last_step_skipped for each in optimizers}

    def state(self) -> dict:
        scalers = amp.state_dict().values()
        seen: dict = {"scales and clean passes": [(scaler["loss_scale"], scaler["unskipped"]) for scaler in scalers]}
        for index, model in enumerate(self.models):
            seen.update({f"model {index}, {name}": _copy(weight) for name, weight in model.named_parameters()})
        for number, optimizer in enumerate(self.optimizers):
            for index, master in enumerate(amp.master_params(optimizer)):
                seen[f"optimizer {number}, master {index}"] = _copy(master)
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
        self.models[model].get_parameter(name).requires_grad_(on)
        return {}

    @torch.no_grad()
    def edit(self, model: int, seed: int, how: str) -> dict:
        values = dict(zip(Toy.NAMES, program.weights(seed), strict=True))
        owner = next(index for index, models in enumerate(self.owned) if model in models)
        optimizer = self.optimizers[owner]
        if how == "edit_by_loading":
            self.models[model].load_state_dict(values)
        elif how == "edit_masters":
            first = len(Toy.NAMES) * self.owned[owner].index(model)
            masters = list(amp.master_params(optimizer))[first : first + len(Toy.NAMES)]
            for master, value in zip(masters, values.values(), strict=True):
                master.data.copy_(value)
            amp.masters_to_weights(optimizer)
        else:
            for name, weight in self.models[model].named_parameters():
                (weight if how == "edit_in_place" else weight.data).copy_(values[name])
            if how == "edit_data":
                amp.weights_to_masters(optimizer)
        return {}

    def resume(self, load_first: bool) -> dict:
        """Save, start again as a new process would, and load, before `initialize` or after it."""
        file = io.BytesIO()
        torch.save([[each.state_dict() for each in (*self.models, *self.optimizers)], amp.state_dict()], file)
        trained = [weight.requires_grad for model in self.models for weight in model.parameters()]
        restore.reset()

        file.seek(0)
        states, scalers = torch.load(file, weights_only=True)
        self._build()
        for weight, on in zip((weight for model in self.models for weight in model.parameters()), trained, strict=True):
            weight.requires_grad_(on)
        if not load_first:
            self._initialize()
        # Before initialize, O3's half state meets float32 parameters.
        with casting_loaded_state() if load_first else contextlib.nullcontext():
            for each, state in zip((*self.models, *self.optimizers), states, strict=True):
                each.load_state_dict(state)
        if load_first:
            self._initialize()
        amp.load_state_dict(scalers)
        return {}
