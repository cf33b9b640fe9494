"""The benchmarks run, measure real steps of the stated models, and report honestly. Nothing here is timed."""

import json
import math
from xml.etree import ElementTree

import pytest
import torch

import shim as amp
from benchmarks import darts, measure, no_extension, publish, report, suites, workloads
from benchmarks.__main__ import SUITES, main
from benchmarks.contenders import CONTENDERS, SCALE
from benchmarks.fast import suite as fast
from benchmarks.fast.looping_adamw import LoopingAdamW
from benchmarks.fast.styles import EAGER, PEER
from shim.optimizers.transformers_adamw import AdamW


def test_smoke_run(device, tmp_path):
    names = [name for name in SUITES if name not in ("fast", "plain")]  # these start processes, and are tested below
    assert main(["--smoke", "--device", device, "--out", str(tmp_path), "--suites", *names]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["environment"]["torch"] == torch.__version__
    assert all(cell["median"] > 0 for row in results["suites"]["step"].values() for cell in row.values())
    assert "## Whole step (ms)" in (tmp_path / "results.md").read_text()
    profile = (tmp_path / "profile.txt").read_text()
    assert "== DARTS, shim O2, whole step" in profile
    assert device == "cpu" or not amp.kernels.is_native(torch.device(device)) or "shim::" in profile


def test_darts_smoke_run(device, tmp_path):
    darts.main(["--smoke", "--device", device, "--out", str(tmp_path), "--models", "5", "--levels", "O1", "O2"])
    results = json.loads((tmp_path / "darts.json").read_text())
    assert [row["models"] for row in results["series"]] == [1, 2, 3, 4, 5]
    assert [row["first order"] > 0.99 for row in results["cosines"]] == [True] * 4


@pytest.mark.parametrize(
    ("name", "tensors", "elements"),
    [
        ("resnet", 161, 25_557_032),
        ("cifar", 62, 11_689_512),
        ("bert", 201, 109_483_778),
        ("gpt2", 292, 354_823_168),
        ("elements", 161, 255_570_320),
    ],
)
def test_models_have_the_published_sizes(name, tensors, elements):
    with torch.device("meta"):
        shapes = workloads.shapes(name, tiny=False)
    assert (len(shapes), sum(math.prod(shape) for shape, _ in shapes)) == (tensors, elements)


@pytest.mark.parametrize("name", ["resnet", "bert"])
def test_contenders_take_the_same_steps(name, device):
    workload = workloads.stand_in(name, device, tiny=True)
    start = torch.nn.utils.parameters_to_vector(workload.build()[1])
    moves = {}
    for title in (title for title in CONTENDERS if not title.endswith(("captured", "kept"))):
        contender = CONTENDERS[title](workload)
        for _ in range(2):
            suites.time_span(contender)
        groups = contender.optimizer.param_groups
        moves[title] = torch.nn.utils.parameters_to_vector(groups[0]["params"]) - start
    errors = {title: ((move - moves["float32"]).norm() / move.norm()).item() for title, move in moves.items()}
    assert all(error < 0.01 for error in errors.values()), errors


def test_the_plain_suite_runs_without_the_extension(device):
    assert "the extension was not built" in no_extension.call(amp.kernels.describe)
    row = suites.plain("cifar", suites.Settings(device, True, 1))["CIFAR ResNet-18"]
    assert [cell["median"] > 0 for cell in row.values()] == [True] * 4


def test_every_layer_norm_of_bert_is_kept():
    model = CONTENDERS["shim O2, layer norms kept"](workloads.whole("bert", "cpu", tiny=True)).model
    layers = [layer for layer in model.modules() if hasattr(layer, "weight")]
    assert all((layer.weight.dtype is torch.float32) == isinstance(layer, torch.nn.LayerNorm) for layer in layers)


def test_contenders_share_neither_casts_nor_scalers(device):
    workload = workloads.stand_in("resnet", device, tiny=True)
    o1, o2, later = (CONTENDERS[title](workload) for title in ("shim O1", "shim O2", "shim O2"))
    square = torch.ones(2, 2, device=device)
    for contender, dtype in (o2, torch.float32), (o1, torch.float16), (o2, torch.float32):
        with contender.running():
            assert (square @ square).dtype == dtype

    workload.model.args[1][0].fill_(torch.inf)
    o2.step()
    assert [amp.status(c.optimizer).loss_scale for c in (o1, o2, later)] == [SCALE, SCALE / 2, SCALE]


@pytest.mark.parametrize("title", ["torch.amp stock", "torch.amp fused", "shim O1", "shim O2"])
def test_a_skipped_step_is_not_a_result(title, device):
    workload = workloads.whole("resnet", device, tiny=True)
    workload.batch[0].fill_(torch.inf)
    rows = suites.race(workload, (title,), lambda contender: suites.time_steps(contender, 1), 0, 1)
    assert "skipped" in rows["ResNet-50"][title]["error"]


def test_contenders_take_turns_and_outlive_a_failure(capsys):
    calls = []

    def sampler(name, values):
        return lambda: calls.append(name) or values.pop(0)

    setups = {"a": lambda: sampler("a", [99, 1, 3, 2]), "b": lambda: sampler("b", [5, 5]), "c": lambda: 1 / 0}
    row = measure.interleave(setups, warmup=1, repeats=3)
    assert "".join(calls) == "abbaaba"
    assert row["a"] == {"median": 2, "low": 1.5, "high": 2.5, "samples": [1, 3, 2]}
    assert row["b"]["error"].startswith("IndexError")
    assert row["c"]["error"].startswith("ZeroDivisionError")
    assert "c failed" in capsys.readouterr().out


def test_a_script_runs_in_a_process_for_each_style(device):
    found = fast.race("unrolled", suites.Settings(device, True, 1), [EAGER, "shim O2 --fast"])
    assert all(cell["median"] > 0 for cell in found["fast-unclipped"]["DARTS, second order"].values())
    assert "shim O2 --fast over eager" in report.tables(found)["speed-ups"]


def test_the_looping_adamw_takes_transformers_steps():
    weights = [torch.linspace(-1, 1, 5).requires_grad_() for _ in range(2)]
    for kind, weight in zip((LoopingAdamW, AdamW), weights, strict=True):
        optimizer = kind([weight], lr=0.1, weight_decay=0.2)
        for _ in range(3):
            weight.grad = weight.detach().cos()
            optimizer.step()
    torch.testing.assert_close(*weights)


@pytest.fixture
def results():
    def row(*medians):
        return {name: measure.summary([x]) for name, x in zip((EAGER, PEER, "shim O2 --fast"), medians, strict=True)}

    found = {
        "fast": {"BERT-base": {**row(30, 25, 20), "shim O1": {"error": "RuntimeError: no"}}, "GPT-2": row(60, 50, 10)},
        "fast-preparation": {"BERT-base": row(1, 61, 21)},
    }
    return {"environment": {"device": "a GPU", "torch": "2"}, "smoke": False, "suites": found}


def test_ratios_point_the_right_way(results):
    page = report.markdown(results)
    assert "| BERT-base | 1.50 | 1.25 |\n| GPT-2 | 6.00 | 5.00 |" in page
    assert "with a compiled peer | 3.00 | 2.50 |" in page
    assert "| BERT-base | 1 s | 61 s, 12,000 steps | 21 s, 2,000 steps |" in page
    assert "- fast, BERT-base, shim O1: RuntimeError: no" in page


def test_the_page_shows_the_kept_results():
    page, kept = publish.PAGE.read_text(), json.loads(publish.KEPT.read_text())
    assert publish.filled(page, kept) == page
    kept["suites"]["fast"]["GPT-2"][EAGER]["median"] *= 2
    assert publish.filled(page, kept) != page


def test_chart_shows_the_measured_ratios(results, tmp_path):
    from benchmarks import chart  # matplotlib is slow to import

    (tmp_path / "results.json").write_text(json.dumps(results))
    chart.main([str(tmp_path / "results.json"), str(tmp_path / "chart.svg")])
    words = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"BERT-base", "1.50", "shim O2 --fast, unedited script"} <= words
    assert "shim O1, unedited script" not in words


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--device cpu", "need a CUDA device"),
        ("--smoke --repeats 0", "at least 1"),
        ("--smoke --suites step --workloads gpt2", "step has resnet, bert, darts"),
    ],
)
def test_bad_options_are_named(options, message, capsys):
    with pytest.raises(SystemExit):
        main(options.split())
    assert message in capsys.readouterr().err


def test_a_stand_in_has_the_dtypes_of_its_model_at_o2():
    real, stand_in = (
        CONTENDERS["shim O2"](build("resnet", "cpu", tiny=True)) for build in (workloads.whole, workloads.stand_in)
    )
    dtypes = [parameter.dtype for parameter in real.parameters]
    assert [parameter.dtype for parameter in stand_in.parameters] == dtypes
    assert set(dtypes) == {torch.float16, torch.float32}
