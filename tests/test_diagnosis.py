import copy
import math
import pickle
import warnings
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shim as amp
from shim.core import events
from shim.diagnosis import _verdicts, _watched
from shim.diagnosis.backward import PATIENCE
from shim.diagnosis.findings import PRINTS_PER_KIND
from tests.faults.runs import Run, assert_same, sgd, steep

every_level = pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3", "O4", "O5"])
float16_levels = pytest.mark.parametrize("level", ["O1", "O2"])


@pytest.fixture(autouse=True)
def _nothing_watched():
    for diagnosis in list(_watched.values()):  # of models that the collector has yet to free
        diagnosis.remove()


@pytest.fixture
def level():
    return "O2"


@pytest.fixture
def run(level, device):
    return Run(level, device)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def net(middle=None):
    layers = dict(first=nn.Linear(6, 8), relu=nn.ReLU(inplace=True), middle=middle or nn.Tanh(), last=nn.Linear(8, 3))
    return nn.Sequential(OrderedDict(layers))


def watched(run, middle=None, **options):
    model, optimizer = run.setup(sgd, lambda: net(middle), **options)
    return model, optimizer, amp.diagnose(model)


def found(diagnosis):
    return [(finding.kind, finding.module) for finding in diagnosis.findings]


@every_level
def test_healthy_training_is_unchanged_and_quiet(run, capsys):
    expected, its_optimizer = run.setup(sgd, lambda: net(nn.BatchNorm1d(8)))
    run.train(expected, its_optimizer)
    model, optimizer, diagnosis = watched(run, nn.BatchNorm1d(8))
    run.train(model, optimizer)
    assert_same(model.state_dict(), expected.state_dict())
    assert (diagnosis.findings, capsys.readouterr().out) == ([], "")


@every_level
@pytest.mark.parametrize(
    "function", [lambda x: (x - 1e3).sqrt(), lambda x: 1 / (0 * x), torch.log], ids=["NaN", "inf", "-inf"]
)
def test_the_first_module_with_a_bad_output_is_named(function, run, capsys):
    model, optimizer, diagnosis = watched(run, Apply(function))
    run.train(model, optimizer, [0])
    assert found(diagnosis) == [("output", "middle"), ("loss", "middle")]
    assert "'middle' (Apply)" in diagnosis.findings[0].message
    assert capsys.readouterr().out.splitlines() == [f"amp.diagnose [{f.kind}] {f.message}" for f in diagnosis.findings]


@float16_levels
def test_an_output_beyond_float16_says_so_without_any_pass(run):
    model, _, diagnosis = watched(run)
    nn.init.constant_(model.first.weight, 100)
    with torch.no_grad():
        model(torch.full((2, 6), 500.0, device=run.device))
    assert found(diagnosis) == [("output", "first")]
    assert "reached 500 before it, and float16 ends at 65504" in diagnosis.findings[0].message


@every_level
def test_a_bad_input_is_not_blamed_on_a_module(run):
    model, optimizer, diagnosis = watched(run)
    run.backward(model(input=math.nan * run.random(0, 4, 6)).sum(), optimizer)
    assert found(diagnosis) == [("input", ""), ("loss", "")]


def test_a_bad_weight(run):
    model, _, diagnosis = watched(run)
    nn.init.constant_(model.last.bias, math.nan)
    run.loss(model)
    assert found(diagnosis) == [("weights", "last")]


@every_level
def test_a_bad_loss_of_finite_outputs(run):
    model, optimizer, diagnosis = watched(run)
    run.backward(run.loss(model) * math.inf, optimizer)
    assert found(diagnosis) == [("loss", None)]


class Block(nn.Module):
    """Has code of its own between its modules, takes a mask, and returns a nest."""

    def __init__(self, between):
        super().__init__()
        self.between, self.layers = between, nn.ModuleList([nn.Linear(6, 8), nn.Linear(8, 3)])

    def forward(self, x, mask=0):
        hidden = self.layers[1](self.between(self.layers[0](x)))
        return {"outputs": [(hidden + mask, None)], "ids": hidden.argmax(1), "name": "block"}


@pytest.mark.parametrize(
    ("between", "expected"), [(lambda x: x * math.nan, "output"), (lambda x: (0 * x).float().sqrt().to(x), "gradient")]
)
@float16_levels
def test_code_between_modules_belongs_to_their_parent(between, expected, run):
    model, optimizer = run.setup(sgd, lambda: nn.Sequential(Block(between)))
    diagnosis = amp.diagnose(model)
    run.backward(run.error(model(run.random(0, 16, 6))["outputs"][0][0]), optimizer)
    assert found(diagnosis)[0] == (expected, "0")


def test_a_mask_is_no_finding_and_hides_none(run):
    model, optimizer = run.setup(sgd, lambda: Block(Apply(torch.tanh)))
    diagnosis, mask = amp.diagnose(model), torch.tensor([0, 0, -math.inf], device=run.device)

    def step():
        run.backward(model(run.random(0, 16, 6), mask)["outputs"][0][0].softmax(1)[:, 0].mean(), optimizer)

    step()
    assert found(diagnosis) == []
    model.between.function = lambda x: x * math.nan
    step()
    assert found(diagnosis) == [("output", "between"), ("loss", "between")]


class Amplify(nn.Module):
    """The identity, with a gradient of 10,000 made in place."""

    def forward(self, x):
        return (x - x.detach()).mul_(1e4) + x.detach()


@float16_levels
@pytest.mark.parametrize("how", ["scale_loss", "delayed", "grad", "reentrant", "non-reentrant"])
def test_a_scale_that_is_too_high(how, run):
    model, optimizer, diagnosis = watched(run, Amplify())
    x = run.random(0, 16, 6).requires_grad_()
    loss = run.error(checkpoint(model, x, use_reentrant=how == "reentrant") if "reentrant" in how else model(x))
    if how == "grad":
        amp.grad(loss, model.first.weight)
    else:
        run.backward(loss, optimizer, delay_unscale=how == "delayed")
    assert found(diagnosis) == [("scale", "middle")]
    assert "loss scale 1024" in diagnosis.findings[0].message and "MulBackward" in diagnosis.findings[0].message


@float16_levels
def test_an_overflow_in_a_weights_gradient_alone(run):
    model, optimizer, diagnosis = watched(run, nn.Identity())
    run.backward(model(torch.full((16, 6), 1e4, device=run.device)).mean(), optimizer)
    assert found(diagnosis) == [("scale", "last")]
    assert "AddmmBackward" in diagnosis.findings[0].message


@every_level
def test_a_steep_point_that_no_scale_cures(run):
    model, optimizer, diagnosis = watched(run, Apply(lambda x: (0 * x).sqrt()), loss_scale=1.0)
    run.train(model, optimizer, [0])
    assert found(diagnosis) == [("gradient", "middle")]
    assert "SqrtBackward" in diagnosis.findings[0].message


def test_a_gradient_that_the_loss_function_spoils(run):
    model, optimizer, diagnosis = watched(run)
    run.backward(steep(run.loss(model)), optimizer)
    assert found(diagnosis) == [("gradient", "")]
    assert "loss function" in diagnosis.findings[0].message


def test_a_bad_gradient_that_reaches_no_parameter_is_no_finding(run):
    model, optimizer, diagnosis = watched(run, Apply(torch.sqrt))  # the ReLU stops it
    run.train(model, optimizer, [0])
    assert (found(diagnosis), amp.status(optimizer).steps_skipped) == ([], 0)


def test_of_several_models_only_the_one_at_fault_reports(run):
    generator, optimizer = run.setup(sgd, lambda: nn.Linear(6, 6))
    critic, _, of_critic = watched(run, Amplify())
    others = [amp.diagnose(generator), watched(run)[2]]
    run.backward(run.error(critic(generator(run.random(0, 16, 6)))), optimizer)
    assert [found(each) for each in (of_critic, *others)] == [[("scale", "middle")], [], []]


@pytest.mark.parametrize("factor", [math.nan, 1e4])
@pytest.mark.parametrize("level", ["O1", "O2", "O5"])
def test_ruined_batch_norm_statistics(factor, run):
    model, optimizer, diagnosis = watched(run, nn.Sequential(nn.BatchNorm1d(8), nn.Tanh()))
    run.train(model, optimizer)
    assert found(diagnosis) == []
    model(factor * run.random(0, 16, 6))
    assert found(diagnosis)[-1] == ("statistics", "middle.0")
    assert "reset_running_stats" in diagnosis.findings[-1].message


@pytest.mark.parametrize(
    ("level", "scale", "layers"),
    [("O1", 1.0, ["first"]), ("O2", 1.0, ["first"]), ("O3", 1.0, ["first"]), ("O2", 1024.0, []), ("O5", 1.0, [])],
)
def test_layers_whose_gradients_underflow(scale, layers, run):
    model, optimizer, diagnosis = watched(run, Apply(lambda x: x * 1e-4), loss_scale=scale)
    run.train(model, optimizer, [0])
    assert found(diagnosis) == [("underflow", layer) for layer in layers]


@float16_levels
def test_a_gradient_of_zero_counts_only_when_it_stays_so(run):
    model, optimizer, diagnosis = watched(run, Apply(lambda x: 0 * x))
    run.train(model, optimizer, range(PATIENCE - 1))
    assert found(diagnosis) == []
    run.train(model, optimizer, [0])
    assert found(diagnosis) == [("underflow", "first")]


def test_repeats_are_counted_and_printing_has_a_limit(run, capsys):
    model = run.model(lambda: nn.Sequential(*(nn.Linear(6, 6) for _ in range(8))))
    diagnosis = amp.diagnose(model)
    for layer in reversed(model):
        nn.init.constant_(layer.bias, math.nan)
        for _ in range(3):
            run.loss(model)
    assert [(f.module, f.count) for f in diagnosis.findings] == [(str(i), 3) for i in reversed(range(8))]
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == PRINTS_PER_KIND and "not printed" in lines[-1]


def test_the_environment_variable_watches_every_model_and_repeats_nothing(run, capsys, monkeypatch):
    monkeypatch.setenv("SHIM_DIAGNOSE", "1")
    models = []
    for _ in range(3):
        models.append(run.setup(sgd, lambda: net(Apply(torch.log)))[0])
        run.initialize(models[-1])
        run.loss(models[-1])
    assert capsys.readouterr().out.count("amp.diagnose") == 1
    assert [[finding.count for finding in amp.diagnose(model).findings] for model in models] == [[1]] * 3
    assert amp.diagnose(nn.DataParallel(models[0])) is amp.diagnose(models[0])


def test_removal_leaves_nothing_running_and_keeps_the_findings(run, monkeypatch):
    model, optimizer = run.setup(sgd, lambda: net(Amplify()))
    with amp.diagnose(model) as diagnosis:
        run.train(model, optimizer, [0])
        pending = run.loss(model)
    diagnosis.remove()
    monkeypatch.setattr(torch, "aminmax", None)  # by which it reads every value
    run.backward(pending, optimizer)
    run.train(model, optimizer)
    assert [(f.kind, f.count) for f in diagnosis.findings] == [("scale", 1)]
    assert _verdicts not in events.listeners
    assert amp.diagnose(model) is not diagnosis


def test_it_keeps_no_model_alive(run):
    model, optimizer, diagnosis = watched(run, Amplify())
    run.train(model, optimizer)
    references = [weakref.ref(model), weakref.ref(model.first.weight)]
    del model, optimizer
    assert [reference() for reference in references] == [None, None]
    diagnosis.remove()


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_not_watched_until_it_is_diagnosed(copier, run):
    model, _, diagnosis = watched(run)
    twin, bad = copier(model), math.nan * run.random(0, 4, 6)
    assert_same(run.loss(twin), run.loss(model))
    twin(bad)
    of_twin = amp.diagnose(twin)
    twin(bad)
    assert (found(diagnosis), [(f.kind, f.count) for f in of_twin.findings]) == ([], [("input", 1)])


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_in_forward_does_not_confuse_it(error, run):
    def fail(x):
        raise error

    model, _, diagnosis = watched(run, Apply(fail))
    with pytest.raises(error):
        run.loss(model)
    model.middle.function = torch.tanh
    model(math.nan * run.random(0, 4, 6))
    assert found(diagnosis) == [("input", "")]


def test_ruined_statistics_are_blamed_in_evaluation(device):
    model = nn.Sequential(nn.BatchNorm1d(2)).to(device).eval()
    model[0].running_var.fill_(torch.nan)
    with amp.diagnose(model) as diagnosis:
        model(torch.ones(3, 2, device=device))
    assert set(found(diagnosis)) == {("statistics", "0")}


@pytest.mark.parametrize("form", [pytest.param("compile", marks=pytest.mark.needs_torch(2, 8)), "script"])
def test_of_compiled_code_it_still_names_the_parameters(form, run):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.* is deprecated")
        model, optimizer = run.setup(sgd, lambda: torch.jit.script(net()) if form == "script" else net())
    diagnosis = amp.diagnose(model)
    if form == "compile":
        torch.compiler.reset()
        model = torch.compile(model, backend="eager", fullgraph=True)
    run.overflow(model, optimizer)
    assert found(diagnosis) == [("gradient", None)]
    assert "'first', 'last'" in diagnosis.findings[0].message


def test_unusual_tensors_can_be_read(device):
    model = nn.Sequential(nn.Identity())
    diagnosis, bad = amp.diagnose(model), torch.full((2, 2), math.nan, device=device)
    for harmless in (bad[:0], bad.to("meta"), bad.isnan(), None):
        model(harmless)
    assert found(diagnosis) == []
    model(bad.to_sparse())
    model(torch.nested.as_nested_tensor([bad, bad[:1]], layout=torch.jagged))
    torch.func.vmap(model)(bad)
    assert [(f.kind, f.count) for f in diagnosis.findings] == [("input", 3)]


def test_only_a_module_can_be_diagnosed():
    with pytest.raises(TypeError, match=r"nn\.Module, not list"):
        amp.diagnose([net()])


@float16_levels
def test_an_attention_mask_is_not_blamed_for_an_overflow(run):
    model = run.model(lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0))
    nn.init.constant_(model.self_attn.in_proj_weight, 100)
    run.initialize(model)
    diagnosis = amp.diagnose(model)
    mask = nn.Transformer.generate_square_subsequent_mask(3, run.device)
    model(torch.full((3, 1, 8), 500.0, device=run.device), mask)
    assert found(diagnosis) == [("output", "self_attn")]


def test_statistics_that_the_first_watched_batch_ruins_are_flagged(run):
    model = run.model(lambda: nn.BatchNorm1d(6))
    diagnosis = amp.diagnose(model)
    model(1e4 * run.random(0, 16, 6))
    assert found(diagnosis) == [("statistics", "")]


def test_a_rank_says_which_it_is(monkeypatch, capsys):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 3)
    model = nn.Tanh()
    with amp.diagnose(model):
        model(torch.tensor(math.nan))
    assert capsys.readouterr().out.startswith("amp.diagnose on rank 3 [input]")
