"""The text, the JSON and the page, of a report in which every name is awkward and every figure is too."""

import json
import math
from html.parser import HTMLParser

import pytest

from shim.check import report as records

NAME = "ema['<script>alert(1)</script>\"&amp;\x1b[2J']"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def report_with(value):
    figures = records.Figures(value, value, value)
    weights = [records.WeightReport(NAME, figures, figures, True, value, 0.5)] * 9
    history = [records.StepReport(1, figures, figures)]
    optimizer = records.OptimizerReport(NAME, 1, 0, [(1, 1.0)], figures, figures, history, weights, [NAME], [NAME])
    fault = records.Fault("state", NAME, NAME, NAME, 1, NAME, [NAME], NAME, [NAME])
    state, cost = records.StateReport(NAME, 1, True, figures), records.Cost(value, 1)
    level = records.LevelReport(NAME, NAME, True, [fault], [optimizer], [state], {NAME: value}, NAME, cost)
    return records.Report(NAME, 1, NAME, [level], cost, NAME, [NAME], NAME)


@pytest.mark.parametrize("value", [0.99, 1.0, 0.0, -1.0, 1e300, math.inf, math.nan])
def test_names_stay_text_and_any_figure_can_be_shown(value, tmp_path):
    report = report_with(value)
    report.write(tmp_path)

    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "script" not in page.tags and page.text.count(NAME) > 20
    assert page.tags.count("svg") == (3 if math.isfinite(value) else 1)
    assert all(link.startswith("#") for name, link in page.attributes if name in ("href", "src"))
    assert not any("nan" in points or "inf" in points for name, points in page.attributes if name == "points")

    saved = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"), parse_constant=pytest.fail)
    assert saved["levels"][0]["faults"][0]["names"] == [NAME]
    assert saved["levels"][0]["optimizers"][0]["gradient"]["cosine"] == (value if math.isfinite(value) else None)

    assert "\x1b" not in str(report) and NAME.replace("\x1b", "\\x1b") in str(report)
