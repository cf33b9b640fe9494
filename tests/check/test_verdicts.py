"""Whole checks of a tiny script. `nox -s check` has all the planted faults, and many seeds."""

import shlex

import pytest

from matrix.check.plants import PLANTS
from matrix.check.test_plants import assert_found

SEEDS_FROM_EVERYWHERE = """
import random
import numpy
torch.manual_seed(int(sys.argv[2]))  # another in each run, like the clock
own, other = random.Random(), numpy.random.default_rng()
"""
RUN_NUMBER = ["cpu", "{run}"]
SAVE = "torch.save(model.state_dict(), 'last.pt')"
NOISY_LOSS = "F.mse_loss(model(x * own.random() + other.normal() + numpy.random.rand()), y)"


def test_a_sound_script_is_safe_at_its_level_and_at_the_twin(checked):
    report = checked(levels=(), words=RUN_NUMBER, definitions=SEEDS_FROM_EVERYWHERE, loss=NOISY_LOSS)
    assert report.safe, str(report)
    assert [(level.name, level.faults) for level in report.levels] == [("O2", []), ("O5", [])]
    assert [level.injected_overflow.partition(":")[0] for level in report.levels] == ["survived", "not tried"]
    (sgd,) = report.levels[0].optimizers
    assert 0.999 < sgd.gradient.cosine < 1 and sgd.gradient.norm_ratio == pytest.approx(1, abs=0.01)
    assert 0.999 < sgd.update.cosine < 1 and sgd.update.norm_ratio == pytest.approx(1, abs=0.01)
    assert {state.name for state in report.levels[0].state} == {"model.norm.running_mean", "model.norm.running_var"}
    assert shlex.split(report.fastest_safe_command)[:4] == ["python", "-m", "shim", "run"]


def test_the_figures_are_those_of_a_gradient_that_is_known(checked):
    """One weight's gradient is 8 times too large at O1, where the script sees the scale."""
    report = checked(
        levels="O1",
        options='opt_level="O1", loss_scale=8.0',
        optimizer="SGD([model.head.bias], 1e-3)",
        loss="F.linear(model.head.bias, torch.tensor([[1.0, 2, 4, 1e-9]])).sum()",
        before_step="model.head.bias.grad *= amp.status(optimizer).loss_scale",
    )
    assert report.status == 1
    (weight,) = report.levels[0].optimizers[0].weights
    assert weight.name == "model.head.bias"
    assert (weight.gradient.cosine, weight.gradient.norm_ratio) == pytest.approx((1, 8))
    assert weight.update.norm_ratio == pytest.approx(8, rel=1e-3)
    assert weight.headroom == pytest.approx(11, abs=0.01)  # from 4 * 8 to 65504
    assert weight.underflow == 0.25


def test_gradients_that_are_only_rounding_error_are_not_the_worst(checked):
    block = "nn.Linear(32, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 32)"
    layers = f"nn.Sequential(*(m for _ in range(24) for m in ({block})))"
    weights = checked(levels="O1", steps=1, layer=layers).levels[0].optimizers[0].weights
    before_norms = {f"model.extra.{4 * block}.bias" for block in range(24)}
    assert before_norms <= {weight.name for weight in weights if not weight.has_signal}
    assert not before_norms & {weight.name for weight in weights[:40]}


def test_each_pass_counts_with_its_own_scale(checked):
    passes = """
    for loss_id, size in enumerate((1 / 4, 1024)):
        with amp.scale_loss(size * model.head.bias.float().sum(), optimizer, loss_id=loss_id) as scaled_loss:
            scaled_loss.backward()
    """
    state = "amp.load_state_dict({'loss_scaler0': amp.state_dict()['loss_scaler0'], 'loss_scaler1': LOW})"
    report = checked(
        definitions="LOW = dict(loss_scale=1.0, unskipped=0)",
        options='opt_level="O2", num_losses=2',
        optimizer="SGD([model.head.bias], 1e-6)",
        after_initialize=state,
        backward=passes,
    )
    assert report.levels[0].optimizers[0].weights[0].headroom == pytest.approx(2, abs=0.01)


def test_a_gradient_that_is_never_in_half_has_the_headroom_of_float32(checked):
    report = checked(levels="O1", optimizer="SGD([model.head.bias], 1e-3)", loss="4 * model.head.bias.sum()")
    assert report.levels[0].optimizers[0].weights[0].headroom == pytest.approx(128 - 2 - 16)


@pytest.mark.parametrize("name", ["half EMA that hardly moves", "grad = None as a freeze"])
def test_a_fault_is_found_in_its_place_and_a_safe_level_is_offered(name, checked, tmp_path):
    report = checked(steps=12, **PLANTS[name].slots)
    assert_found(PLANTS[name], tmp_path / "train.py", report)
    assert report.fastest_safe_command == "python -m shim run --opt-level O1 train.py"


LOOK_ASIDE = """
centre = model.body.weight.detach().clone()
(direction,) = amp.grad(loss, [model.body.weight], optimizer)
model.body.weight.data.add_(0.1 * DIRECTION)  # here
model(x)
model.body.weight.data.copy_(centre)
with amp.scale_loss(F.mse_loss(model(x), y), optimizer) as scaled_loss:
    scaled_loss.backward()
"""
EARLY_CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 1.0)"


def test_an_overflow_that_is_not_survived_has_its_line_and_remedy_beside_an_earlier_fault(checked):
    """The weight is restored, so only the running statistics stay spoilt, and the forward pass changes those."""
    script = dict(levels="O1", before_initialize="model.head = nn.Sequential(nn.BatchNorm1d(32), model.head)")
    report = checked(**script, backward=LOOK_ASIDE.replace("DIRECTION", "direction"), in_block=EARLY_CLIP)
    (level,) = report.levels
    assert level.injected_overflow == "not survived"
    assert [fault.kind for fault in level.faults] == ["gradient", "overflow"], str(report)
    overflow = level.faults[1]
    assert overflow.line.endswith("# here") and "nan_to_num(1, 1, 1)" in overflow.remedy, str(report)
    shown = " ".join(str(report).split())
    assert " ".join(overflow.line.split()) in shown and overflow.remedy in shown

    cured = checked(**script, backward=LOOK_ASIDE.replace("DIRECTION", "direction.nan_to_num(1, 1, 1)"))
    assert cured.safe and cured.levels[0].injected_overflow == "survived", str(cured)


def test_an_overflow_that_follows_from_another_fault_is_no_second_fault(checked):
    report = checked(
        steps=20,
        before_initialize="""
            model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
            optimizer = torch.optim.SGD(model.parameters(), 3)
        """,
        options='opt_level="O2", max_loss_scale=128',
        loss="F.mse_loss(model(x[:32]), 10 * x[:32, :4])",
        before_step="nn.utils.clip_grad_norm_(model.parameters(), 0.5)",
    )
    level = report.levels[0]
    assert level.optimizers[0].skipped
    assert ([fault.kind for fault in level.faults], level.injected_overflow) == (["gradient"], "survived"), str(report)


def test_the_table_has_the_step_of_a_late_fault(checked):
    report = checked(levels="O1", steps=6, in_block=f"if step > 3: {EARLY_CLIP}")
    assert "SGD: gradients, step 5 " in str(report)


def test_rows_that_only_another_pass_reaches_are_no_underflow(checked):
    report = checked(
        levels="O5",
        before_initialize="""
            model.words = nn.Embedding(100, 4)
            optimizer.add_param_group({"params": model.words.weight})
        """,
        backward="""
            for words in torch.randint(100, (2, 64)):
                with amp.scale_loss(F.mse_loss(model(x), y + model.words(words)), optimizer) as scaled_loss:
                    scaled_loss.backward()
        """,
    )
    assert {weight.name: weight.underflow for weight in report.levels[0].optimizers[0].weights}[
        "model.words.weight"
    ] == 0


def test_the_early_overflow_of_a_short_script_hides_no_later_fault(checked):
    report = checked(
        levels="O1",
        steps=8,
        loop="range(6)",
        in_block=f"if step > 2: {EARLY_CLIP}",
        after_step="model.body.weight.data -= 0.01 * model.body.weight.grad",
    )
    assert {"gradient", "overflow"} <= {fault.kind for fault in report.levels[0].faults}, str(report)


def test_skipped_steps_are_counted_and_raise_no_alarm(checked, tmp_path):
    report = checked(loss="100 * F.mse_loss(model(x), y)", optimizer="SGD(model.parameters(), 1e-4)", after_step=SAVE)
    assert report.safe, str(report)
    assert (tmp_path / "last.pt").exists()  # it is never read, so it stays
    (sgd,) = report.levels[0].optimizers
    assert sgd.skipped >= 3 and sgd.steps == sgd.skipped + 4
    assert sgd.scales[-1][1] == 2 ** (16 - sgd.skipped)
    assert len(sgd.history) == 4


@pytest.mark.parametrize(
    ("slots", "cause"),
    [
        (dict(definitions="raise KeyError('no such data')"), "crashed with exit status 1"),
        (dict(definitions="sys.exit()"), "never called amp.initialize"),
        (dict(options="enabled=False"), "never called amp.initialize"),
        (dict(optimizer="SGD(model.parameters(), 30.0)", steps=6), "diverges even in float32"),
        (dict(definitions="open('output', 'x')"), "in place of {run}"),
        (
            dict(definitions="F.binary_cross_entropy_with_logits(torch.ones(2), torch.full((2,), 1))"),
            "Add `--torch 1.4`",
        ),
        (dict(loop="range(0)"), "took no step"),
        (dict(after_initialize="import time; time.sleep(99)", timeout=1), "time limit"),
    ],
    ids=["crash", "no initialize", "disabled", "diverges", "own files", "old torch", "no step", "stuck"],
)
def test_what_cannot_be_checked_has_its_cause(slots, cause, checked):
    report = checked(**slots)
    assert (report.status, report.safe, report.fastest_safe_command) == (2, False, None), str(report)
    assert cause in report.verdict, str(report)
    assert ("no such data" in str(report)) == ("crashed" in cause)


#: 0 in the level's run and in float32's, which come first. They agree, so only the noise can give the script away.
UNSEEDED = "max(0, int(sys.argv[2]) - 2)"
SECOND_OPTIMIZER = dict(
    before_initialize="other = torch.optim.SGD([bias := torch.ones(4, requires_grad=True)], 0.1)",
    options='opt_level="O4"',
    after_initialize="_, other = amp.initialize([], other, opt_level='O4')",
    after_step=f"other.zero_grad()\n(bias - {UNSEEDED}).square().sum().backward()\nother.step()",
)


def shifted(*shifts):
    return dict(loss=f"F.mse_loss(model(x), y.abs() + ({UNSEEDED} and float({shifts}[min(step, 3)])))")


@pytest.mark.parametrize(
    ("slots", "parting"),
    [
        (shifted(1, 1, 1, 1), "1 of SGD"),
        (shifted(0.002, 1, 1, 1), "2 of SGD"),
        (shifted(0, 0, 1, 1), "3 of SGD"),
        (dict(loss=f"F.cross_entropy(1e-4 * model(x), y.argmax(1).roll({UNSEEDED}))"), "1 of SGD"),
        (dict(before_step=f"model.head.bias.grad += step * {UNSEEDED}"), "2 of SGD"),
        (SECOND_OPTIMIZER, "1 of SGD #2"),
        (shifted(0, "nan", 0, 0), "2 of SGD"),
    ],
    ids=[
        "at once",
        "slightly at first",
        "from the third step",
        "other labels",
        "gradient noise",
        "second optimizer",
        "NaN",
    ],
)
def test_a_script_that_does_not_repeat_is_never_called_safe(slots, parting, checked):
    report = checked(levels="O4", words=RUN_NUMBER, **slots)
    assert report.status == 2 and f"differ too much to judge: at step {parting} " in report.verdict, str(report)


def test_rounding_that_chaos_enlarges_is_no_reason_to_give_up(checked):
    """As on a GPU, whose sums come in another order in each run."""
    rounding = f"model.stem.weight.grad *= 1 + 2e-6 * {UNSEEDED}"
    chaos = f"model.head.bias.grad += (step > 1) * {UNSEEDED}"
    report = checked(levels="O4", words=RUN_NUMBER, before_step=f"{rounding}\n{chaos}")
    assert report.safe and "gradients, steps 1-2" in str(report), str(report)


def test_chaos_may_have_grown_before_another_optimizer_takes_its_first_step(checked):
    """Also, the loss is a difference of larger terms, as a Wasserstein critic's is."""
    slots = dict(
        SECOND_OPTIMIZER,
        loss=f"(error := F.mse_loss(model(x), y)) - error.detach() + 1e-3 + 1e-6 * {UNSEEDED}",
        before_step=f"model.stem.weight.grad *= 1 + 2e-6 * 6**step * {UNSEEDED}",
        after_step=f"if step > 5:\n    (bias - {UNSEEDED}).square().sum().backward()\n    other.step()",
    )
    report = checked(levels="O4", steps=3, words=RUN_NUMBER, **slots)
    assert report.safe, str(report)


def test_the_seed_decides_what_unseeded_generators_draw(checked, tmp_path):
    for folder in ("train", "test"):  # two files of one name
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "data.py").write_text(
            "from random import Random\nfrom numpy.random import default_rng\nwith open('draws', 'a') as log:\n"
            "    print(Random().random(), Random().random(), default_rng().random(), file=log)"
        )
    for seed in (0, 0, 1):
        checked(seed=seed, definitions="import runpy\nfor f in 'train', 'test': runpy.run_path(f + '/data.py')\nexit()")
    draws = (tmp_path / "draws").read_text().split()
    assert draws[:6] == draws[6:12] and len(set(draws)) == 12


KEEPING_HOUSE = """
os.makedirs("saved", exist_ok=True)
torch.save(model.state_dict(), "saved/new.pt")
os.replace("saved/new.pt", "saved/last.pt")
if exists("train.log"):
    os.rename("train.log", "train.log.1")
    shutil.copy("best.pt", "backup.pt")
    os.remove("best.pt")
    os.system("echo theirs > saved/other_job.pt")
"""


def test_a_script_does_not_resume_from_the_checks_own_runs_and_no_file_is_lost(checked, tmp_path):
    for name in ("train.log", "best.pt"):
        (tmp_path / name).write_text(f"the user's {name}")
    report = checked(
        definitions="import os, shutil\nfrom os.path import exists",
        before_initialize="if exists('saved/last.pt'): model.load_state_dict(torch.load('saved/last.pt'))",
        after_step=KEEPING_HOUSE,
    )
    assert report.safe, str(report)
    (kept,) = tmp_path.glob("shim-check-moved-*")
    assert all(word in report.notes[0] for word in (str(kept), "backup.pt", "saved/last.pt"))
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["other_job.pt"]
    assert (tmp_path / "train.log.1").read_text() == "the user's train.log"
    assert [path.read_text() for path in kept.glob("*/backup.pt")] == ["the user's best.pt"]


@pytest.mark.parametrize("variable", ["SHIM_CACHE_DIR", "XDG_CACHE_HOME", "TRITON_CACHE_DIR"])
def test_a_kernel_that_a_run_compiled_is_no_checkpoint(checked, tmp_path, monkeypatch, variable):
    """On a GPU, some kernels are first needed after training has begun."""
    monkeypatch.setenv(variable, str(tmp_path / "cache"))
    kernel = tmp_path / "cache" / "late.kernel"
    kernel.parent.mkdir()
    report = checked(
        definitions=f"import pathlib; kernel = pathlib.Path({str(kernel)!r})",
        after_step="kernel.read_bytes() if kernel.exists() else kernel.write_bytes(b'code')",
    )
    assert report.safe and "resumes from" not in str(report), str(report)
    assert kernel.exists() and not list(tmp_path.glob("shim-check-moved-*"))


def test_each_run_can_have_its_own_folder(checked, tmp_path):
    report = checked(levels="O4", words=["cpu", "out-{run}"], definitions="open(sys.argv[2], 'x').close()")
    assert sorted(path.name for path in tmp_path.glob("out-*")) == ["out-1", "out-2", "out-3"]
    assert report.fastest_safe_command.endswith("train.py cpu out-0")


def test_a_checkpoint_from_before_the_check_is_never_moved(checked, tmp_path):
    (tmp_path / "last.pt").touch()
    resume = "if getsize('last.pt'): model.load_state_dict(torch.load('last.pt'))"
    report = checked(definitions="from os.path import getsize", before_initialize=resume, after_step=SAVE)
    assert report.status == 2 and "last.pt, which an earlier run of the check wrote" in report.verdict
    assert (tmp_path / "last.pt").exists()
