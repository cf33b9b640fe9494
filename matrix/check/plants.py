"""Faults that users plant in their own scripts, each with its place and with a cure.

The line that the check should point at ends in `# here`.
"""

from dataclasses import dataclass, field

from matrix.check.habits import DEEP

O1, O3, O5 = (f'opt_level="{level}"' for level in ("O1", "O3", "O5"))
ADAM = "Adam(model.parameters(), 1e-3)"


@dataclass
class Plant:
    kind: str  #: of the first fault
    where: str  #: a regular expression for the first tensor that it names
    advice: str  #: one for its cause and remedy
    slots: dict[str, str]  #: of `loop.write`
    cure: dict[str, str] = field(default_factory=dict)  #: other slots, as the remedy has them


ROTARY = """
class Waves(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequency", 1 / 100 ** torch.linspace(0, 1, 32))

    def forward(self, x):
        positions = torch.arange(len(x)).float() * 64
        return x * (positions[:, None] * self.frequency.float()).cos().to(x.dtype)
"""
HAND_MADE_NORM = """
class Norm(nn.Module):
    def forward(self, x):
        x = 300 * x
        return x * ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt()
"""
ONE_PASS_VARIANCE = """
class Standardize(nn.Module):
    def forward(self, x):
        x = x + 20
        variance = (x * x).mean(0) - x.mean(0) * x.mean(0)
        return (x - x.mean(0)) / variance.clamp(min=0.01).sqrt()
"""
TINY_EPSILON = """
class Unit(nn.Module):
    def forward(self, x):
        pairs = x.view(len(x), -1, 2)
        return (pairs / (pairs.abs().sum(-1, keepdim=True) + 1e-9)).flatten(1)
"""
RUNNING_MEAN = """
class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(32))

    def forward(self, x):
        self.level += 1e-4 * (x.detach().mean(0) - self.level)  # here
        return x - self.level
"""
AVERAGE = """
with torch.no_grad():
    for mean, weight in zip(ema.parameters(), model.parameters()):
        mean.mul_(0.999).add_(weight, alpha=0.001)  # here
"""
AVERAGE_THROUGH_STATE_DICT = """
live = model.state_dict()
for name, mean in ema.state_dict().items():
    mean.copy_(0.9 * mean + 0.1 * live[name])  # here
"""
SHADOW = """
for name, weight in model.named_parameters():
    shadow[name] = 0.9995 * shadow[name] + 0.0005 * weight.data  # here
"""
RESET = """
if step == 5:
    model.head.weight.data.normal_(0, 0.1)  # here
"""
PENALTY = """
with amp.scale_loss(loss, optimizer) as scaled_loss:
    grads = torch.autograd.grad(scaled_loss, list(model.parameters()))  # here
for weight, grad in zip(amp.master_params(optimizer), grads):
    weight.grad = grad.float()
"""
UNSCALED = """
for weight, grad in zip(amp.master_params(optimizer), amp.grad(loss, model.parameters(), optimizer)):
    weight.grad = grad
"""
BY_HAND = """
gain.data -= 0.01 * gain.grad  # here
gain.grad = None
"""
SECOND_LOSS = """
with amp.scale_loss(loss, optimizer) as scaled_loss:
    scaled_loss.backward()
model(x).float().abs().mean().backward()  # here
"""
#: A Hessian-vector product by finite differences, as in DARTS. MandyMo/DARTS divides its radius by the weights' norm.
FINITE_DIFFERENCE = """
model.eval()


def curvature(x, y, direction):
    masters = list(amp.master_params(optimizer))
    centre = [master.detach().clone() for master in masters]
    radius = RADIUS  # here
    sides = []
    for sign in (1, -1, 0):
        for master, start, part in zip(masters, centre, direction):
            master.data.copy_(start + sign * radius * part)
        amp.masters_to_weights(optimizer)
        if sign:
            sides += amp.grad(F.mse_loss(model(x).float(), y), model.head.weight, optimizer)
    return (sides[0] - sides[1]) / (2 * radius)


def length(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).norm()
"""
SECOND_ORDER = """
direction = amp.grad(loss, model.parameters(), optimizer)
if length(direction).isfinite():
    *_, head, _ = amp.master_params(optimizer)
    head.grad = curvature(x, y, direction)
"""
LOOKAHEAD = """
if step % 4 == 3:
    for slow, weight in zip(slows, model.parameters()):
        slow += 0.5 * (weight.data - slow)
        weight.data.copy_(slow)  # here
"""
TEACHER = """
for mean, weight in zip(model.teacher.parameters(), model.body.parameters()):
    mean.data = 0.999 * mean.data + 0.001 * weight.data  # here
"""
WITH_TEACHER = """
model.teacher = copy.deepcopy(model.body).requires_grad_(False)
optimizer.add_param_group({"params": model.teacher.parameters()})
"""
NOISE_SCHEDULE = "model.register_buffer('kept', 1 - 1e-4 * torch.arange(1, 65.0)[:, None])"
SCALED_PENALTY = """
x.requires_grad_()
with amp.scale_loss(model(x).mean(), optimizer) as scaled_score:
    (slope,) = torch.autograd.grad(scaled_score, x, create_graph=True)  # here
with amp.scale_loss(loss + slope.square().sum(), optimizer) as scaled_loss:
    scaled_loss.backward()
"""
UNSCALED_PENALTY = """
(slope,) = amp.grad(model(x.requires_grad_()).mean(), x, optimizer, create_graph=True)
with amp.scale_loss(loss + slope.square().sum(), optimizer) as scaled_loss:
    scaled_loss.backward()
"""
CENTRES = "centres = torch.randn(4, requires_grad=True)\nother = torch.optim.SGD([centres], 0.01)"
DECAY = "for weight in {}:\n    weight.data.mul_(1 - 2e-4)  # here"
FREEZE = "for weight in model.body.parameters():\n    weight.grad = None  # here"
CLIP = "nn.utils.clip_grad_norm_({}, 0.1)  # here"
CLIP_VALUES = "for weight in {}:\n    weight.grad.data.clamp_(-0.01, 0.01)  # here"
MASTERS, HALVES = "amp.master_params(optimizer)", "model.parameters()"
COPY = "ema = copy.deepcopy(model).requires_grad_(False)"
COPY_FIRST = dict(before_initialize=COPY, after_initialize="")
KEEP_EXTRA = dict(before_initialize='amp.keep_float32(model, "extra")')
TELL_MASTERS = "\namp.weights_to_masters(optimizer)"

PLANTS = {
    "rounded frequency buffer": Plant(
        "forward", "extra.frequency", "keep_float32.*'extra", dict(definitions=ROTARY, layer="Waves()"), KEEP_EXTRA
    ),
    "half EMA that hardly moves": Plant(
        "state", r"^ema\.", "half precision", dict(after_initialize=COPY, after_step=AVERAGE), COPY_FIRST
    ),
    "EMA through state_dict": Plant(
        "state", r"^ema\.", "state_dict", dict(after_initialize=COPY, after_step=AVERAGE_THROUGH_STATE_DICT), COPY_FIRST
    ),
    "EMA in a dict of half tensors": Plant(
        "state",
        r"^shadow\[",
        "half precision",
        dict(after_initialize="shadow = {n: p.data.clone() for n, p in model.named_parameters()}", after_step=SHADOW),
        dict(after_initialize="shadow = {n: p.data.float().clone() for n, p in model.named_parameters()}"),
    ),
    "running mean in a half buffer": Plant(
        "state", "extra.level", "keep_float32.*'extra", dict(definitions=RUNNING_MEAN, layer="Centre()"), KEEP_EXTRA
    ),
    "a momentum encoder inside the model": Plant(
        "state",
        r"model\.teacher\.",
        "keep_float32.*'teacher",
        dict(before_initialize=WITH_TEACHER, after_step=TEACHER),
        dict(before_initialize=WITH_TEACHER + "amp.keep_float32(model, 'teacher')"),
    ),
    "a noise schedule that the loss reads": Plant(
        "gradient",
        r"model\.kept",
        "keep_float32.*'kept",
        dict(
            before_initialize=NOISE_SCHEDULE,
            loss="((model(x) - y).square() / (1.0001 - model.kept.float())).mean() / 1e3",
        ),
        dict(before_initialize=NOISE_SCHEDULE + "\namp.keep_float32(model, 'kept')"),
    ),
    "a gradient penalty from a scaled score": Plant(
        "gradient",
        "weight",
        r"amp\.grad",
        dict(options=O1 + ", max_loss_scale=64.0", backward=SCALED_PENALTY),
        dict(backward=UNSCALED_PENALTY),
    ),
    "an optimizer that initialize never got": Plant(
        "state",
        "^centres$",
        "still scaled",
        dict(
            options=O1 + ", loss_scale=64.0",
            before_initialize=CENTRES,
            loss="F.mse_loss(model(x) + centres, y)",
            after_step="other.step()  # here\nother.zero_grad()",
        ),
        dict(before_initialize=CENTRES + "\noptimizer.add_param_group({'params': [centres]})", after_step=""),
    ),
    "grad = None as a freeze": Plant(
        "frozen",
        r"model\.body\.",
        "requires_grad_",
        dict(before_step=FREEZE),
        dict(before_step="", after_initialize="model.body.requires_grad_(False)"),
    ),
    "weights reset through .data": Plant(
        "edit", "head.weight", "weights_to_masters", dict(after_step=RESET), dict(after_step=RESET + TELL_MASTERS)
    ),
    "weights changed through state_dict": Plant(
        "edit",
        "head.weight",
        "load_state_dict",
        dict(after_step="state = model.state_dict()\nstate['head.weight'].mul_(0.9)  # here"),
        dict(after_step="state = model.state_dict()\nstate['head.weight'].mul_(0.9)\nmodel.load_state_dict(state)"),
    ),
    "pruning through .data": Plant(
        "edit",
        "body.weight",
        "weights_to_masters",
        dict(after_step="model.body.weight.data[::2] = 0  # here"),
        dict(after_step="model.body.weight.data[::2] = 0" + TELL_MASTERS),
    ),
    "weight decay through .data": Plant(
        "edit",
        "weight",
        "masters_to_weights",
        dict(before_step=DECAY.format(HALVES)),
        dict(before_step=DECAY.format(MASTERS)),
    ),
    "Lookahead through .data": Plant(
        "edit",
        "weight",
        "weights_to_masters",
        dict(before_initialize="slows = [p.data.clone() for p in model.parameters()]", after_step=LOOKAHEAD),
        dict(after_step=LOOKAHEAD + TELL_MASTERS),
    ),
    "clipping of the half gradients": Plant(
        "gradient",
        "weight",
        "master_params",
        dict(before_step=CLIP.format(HALVES)),
        dict(before_step=CLIP.format(MASTERS)),
    ),
    "clipping of the half gradients under Adam": Plant(
        "gradient",
        "weight",
        "master_params",
        dict(optimizer=ADAM, before_step=CLIP_VALUES.format(HALVES)),
        dict(before_step=CLIP_VALUES.format(MASTERS)),
    ),
    "clipping of the half gradients in a chaotic network": Plant(
        "gradient",
        "weight",
        "master_params",
        dict(layer=DEEP, before_step=CLIP.format(HALVES)),
        dict(before_step=CLIP.format(MASTERS)),
    ),
    "clipping inside the block": Plant(
        "gradient",
        "weight",
        "inside amp.scale_loss",
        dict(options=O1, in_block="nn.utils.clip_grad_norm_(model.parameters(), 5.0)  # here"),
        dict(in_block="", before_step=CLIP.format(MASTERS)),
    ),
    "weight decay added inside the block": Plant(
        "gradient",
        "weight",
        "inside amp.scale_loss",
        dict(options=O1, in_block="model.body.weight.grad += 0.2 * model.body.weight.data  # here"),
        dict(in_block="", before_step="model.body.weight.grad += 0.2 * model.body.weight.data"),
    ),
    "scaled gradients from autograd.grad": Plant(
        "gradient", "weight", r"amp\.grad", dict(options=O1, optimizer=ADAM, backward=PENALTY), dict(backward=UNSCALED)
    ),
    "a tensor that is trained by hand": Plant(
        "state",
        "^gain$",
        "still scaled",
        dict(
            options=O1 + ", loss_scale=128.0",
            before_initialize="gain = torch.ones(4, requires_grad=True)",
            loss="F.mse_loss(model(x) * gain, y)",
            after_step=BY_HAND,
        ),
        dict(after_step="gain.grad /= amp.status(optimizer).loss_scale" + BY_HAND),
    ),
    "a second backward outside the block": Plant(
        "gradient",
        "weight|bias",
        "every backward",
        dict(backward=SECOND_LOSS),
        dict(
            backward="with amp.scale_loss(loss + model(x).abs().mean(), optimizer) as scaled:\n    scaled.backward()",
        ),
    ),
    "underflow at a static scale": Plant(
        "gradient",
        "weight",
        "underflow.*dynamic",
        dict(
            optimizer="Adam(model.parameters(), 1e-3, eps=1e-14)",
            options='opt_level="O2", loss_scale=1.0',
            loss="1e-5 * F.mse_loss(model(x).float(), y)",
        ),
        dict(options='opt_level="O2"'),
    ),
    "overflow at a static scale": Plant(
        "gradient",
        "weight",
        "overflow.*dynamic",
        dict(options='opt_level="O1", loss_scale=2.0**20'),
        dict(options=O1),
    ),
    "a small finite-difference radius": Plant(
        "gradient",
        "head.weight",
        "finite difference",
        dict(
            options=O1,
            after_initialize=FINITE_DIFFERENCE.replace("RADIUS", "1e-3 / length(centre)"),
            backward=SECOND_ORDER,
        ),
        dict(after_initialize=FINITE_DIFFERENCE.replace("RADIUS", "0.1 / length(direction)")),
    ),
    "a square that overflows": Plant(
        "gradient",
        "^model.extra$",
        "model.extra.*keep_float32",
        dict(definitions=HAND_MADE_NORM, layer="Norm()"),
        KEEP_EXTRA,
    ),
    "a variance that cancels": Plant(
        "gradient",
        "^model.extra$",
        "model.extra.*keep_float32",
        dict(definitions=ONE_PASS_VARIANCE, layer="Standardize()"),
        KEEP_EXTRA,
    ),
    "an epsilon that rounds to zero": Plant(
        "loss", "^model.extra$", "model.extra.*keep_float32", dict(definitions=TINY_EPSILON, layer="Unit()"), KEEP_EXTRA
    ),
    "updates that round away without masters": Plant(
        "update",
        "weight",
        "O2",
        dict(options=O3, optimizer="SGD(model.parameters(), 1e-4)"),
        dict(options='opt_level="O2"'),
    ),
    "an error on the first overflow": Plant(
        "crash",
        "",
        "not finite",
        dict(
            options=O1, before_step="nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)  # here"
        ),
        dict(before_step="nn.utils.clip_grad_norm_(model.parameters(), 1.0)"),
    ),
    "an overflow that reaches the weights": Plant(
        "overflow",
        "weight",
        "last_step_skipped",
        dict(options=O1, after_step="model.body.weight.data -= 0.01 * model.body.weight.grad  # here"),
        dict(
            after_step="if not amp.status(optimizer).last_step_skipped:\n"
            "    model.body.weight.data -= 0.01 * model.body.weight.grad"
        ),
    ),
    "numpy on a bfloat16 weight": Plant(
        "crash",
        "",
        "BFloat16",
        dict(options=O5, after_step="model.head.weight.detach().cpu().numpy()  # here"),
        dict(after_step="model.head.weight.detach().float().cpu().numpy()"),
    ),
}
