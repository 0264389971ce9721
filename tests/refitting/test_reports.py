import math
import re
from html.parser import HTMLParser
from types import SimpleNamespace
from typing import get_args

import matplotlib
import numpy as np
import pytest

from nas_surrogate._internal.page import figure, svg
from nas_surrogate.refitting.analysis import FrontPoint
from nas_surrogate.refitting.reports import rounded, write_report
from nas_surrogate.refitting.scoring import Score
from nas_surrogate.refitting.screening import Cell, Measure, Pooled, Screening
from nas_surrogate.refitting.searches import Convergence, SplitResult
from nas_surrogate.refitting.validation import FORMULA, Comparison
from nas_surrogate.refitting.verdict import FormulaVerdict, VerdictName
from nas_surrogate.surrogates.base import Card
from nas_surrogate.surrogates.formula import Formula
from nas_surrogate.symbolic.staged import Stage

pytestmark = pytest.mark.filterwarnings("error")

NAN = math.nan
ODD = "</style><script>alert('x')</script><img src=\"//a\"> $a\\b$ &amp; {0} 学习率"


def screening(names, groups=("mnist", "svhn"), note="MIC used 1,000 rows."):
    strengths = dict(zip(names, np.linspace(0.7, 0.02, len(names)).tolist(), strict=True))
    pooled = {
        name: Pooled(
            dcor=d, mic=d / 2, spearman=-d, i_squared=0.3, corrected_p=0, is_kept=d > 0.2, reason=""
        )
        for name, d in strengths.items()
    }
    cells = [
        Cell(
            input=name,
            group=group,
            epoch=epoch,
            n_rows=300,
            dcor=Measure(d, 0.001, 0.002 if d > 0.2 else 0.5),
            mic=Measure(d / 2, 0.01, 0.02),
            spearman=Measure(-d, 1e-30, 1e-28),
            strict_p=0.01,
        )
        for group in groups
        for epoch in (1.0, 20.0)
        for name, d in strengths.items()
    ]
    return Screening(pooled=pooled, cells=cells, notes=[note])


def formula(text="0.912345678 - 0.0123456*square(log(lr) + 5) - 2.5e-7*sqrt(width)/epoch", **card):
    link = card.pop("link", "identity")
    ranges = {"lr": (1e-4, 0.3), "width": (8, 512), "epoch": (1, 20)}
    usual = {"name": "refit", "target": "accuracy", "direction": "maximize", "units": ""}
    return Formula(text, Card(**usual | {"ranges": ranges} | card), link=link)


def comparison(title="Cross-validation", baseline="ridge", part="mnist"):
    return Comparison(
        title=title,
        method="Five folds, with a fresh search in each.",
        scores={
            FORMULA: {"R²": Score(0.812, 0.77, 0.85), "RMSE": Score(0.000412, 0.0004, 0.0005)},
            baseline: {"R²": Score(-0.25), "RMSE": Score(0.00105)},
        },
        parts={part: {FORMULA: 0.7, baseline: 0.1}},
    )


def front(errors=(1.0, 0.5, 0.21, 0.2), chosen=2):
    return [
        FrontPoint(
            n_nodes=1 + 5 * index,
            formula=formula(),
            training_error=0.9 * error,
            validation_error=error,
            standard_error=0.02,
            is_chosen=index == chosen,
        )
        for index, error in enumerate(errors)
    ]


def findings(**changes):
    rng = np.random.default_rng(0)
    actual = rng.uniform(0.1, 0.9, 200)
    usual = {
        "label": "",
        "formula": formula(),
        "verdict": "useful",
        "summary": ["It explains 81% of the held-out variance."],
        "screening": screening(["lr", "width", "dropout"]),
        "stages": [Stage(["lr", "width"], 0.8)],
        "front": front(),
        "convergence": [Convergence(50, 0.7, 0.68, False), Convergence(200, 0.83, 0.81, True)],
        "scale": "accuracy",
        "actual": actual,
        "predicted": actual + rng.normal(0, 0.05, 200),
        "groups": np.array(["mnist", "svhn"] * 100, dtype=object),
        "comparisons": [comparison()],
        "n_refused": 3,
        "inflation": {"width": 12.5},
        "notes": ["The search saw 500 rows."],
        "advice": [],
    }
    own = SimpleNamespace(**usual | changes)
    own.verdict = FormulaVerdict(own.verdict, own.summary, [], "")
    own.search = SplitResult([], own.stages, own.screening, own.n_refused, 0)
    return own


def evidence(*items, comparisons=(), **changes):
    usual = {
        "sources": ["sqlite:///study.db"],
        "counts": {"rows": 12345, "pruned trials": 12},
        "settings": {"engine": "operon"},
        "warnings": ["Late epochs hold only survivors."],
        "notes": ["Two rows had no target."],
        "carried": "",
    }
    return items or [findings()], comparisons, usual | changes


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if data.strip() and self.tags and self.tags[-1][0] != "style":
            self.texts.append(data)

    def find(self, tag, style=None):
        return [a for t, a in self.tags if t == tag and style in (None, a.get("class"))]


@pytest.fixture
def render(tmp_path):
    def render(evidence):
        write_report(*evidence, tmp_path / "report.html")
        source = (tmp_path / "report.html").read_text(encoding="utf-8")
        page = Page(source)
        assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "iframe"}
        assert all(link["href"].startswith("#") for link in page.find("a"))
        assert not re.search(r"url\((?!#)|@import|\b(nan|inf)\b", source)
        return page

    return render


def test_it_leads_with_the_verdict_and_holds_all_the_evidence(render):
    page = render(evidence())
    expected = [
        "The formula is useful",
        "Late epochs hold only survivors.",
        "0.01235",
        str(formula()),
        "How to use it",
        "Size against error",
        "Predicted against actual",
        "0.770 to 0.850",
        "0.000412",
        "epoch 20",
        "12.5",
        "Convergence",
        "The search saw 500 rows.",
        "sqlite:///study.db",
        "12,345",
        "operon",
    ]
    assert [text for text in dict.fromkeys(page.texts) if text in expected] == expected
    assert len(page.find("td", "heat chance")) == 4  # The weakest input's dCor, in each cell.


def test_each_verdict_has_its_own_headline_and_is_said_once(render):
    headlines = set()
    for verdict in get_args(VerdictName):
        page = render(evidence(findings(verdict=verdict, summary=["Why."]), warnings=["Why."]))
        assert page.texts.count("Why.") == 1
        headlines.add(page.texts[page.texts.index("Why.") - 1])
    assert len(headlines) == len(get_args(VerdictName))


def test_the_ring_is_on_the_smallest_formula_whose_bar_reaches_the_line(render):
    page = render(evidence())
    ids = [attributes.get("id") for _, attributes in page.tags]

    def marks(name, tag):
        return [attributes for t, attributes in page.tags[ids.index(name) :] if t == tag]

    line = float(marks("best", "path")[0]["d"].split()[2])
    feet = [bar["d"].split()[1:3] for bar in marks("bars", "path")[:4]]
    reaching = [x for x, y in feet if float(y) >= line]
    assert len(reaching) == 2 and marks("rings", "use")[0]["x"] == reaching[0]


@pytest.mark.parametrize("n_findings", [1, 2])
def test_users_text_stays_text(render, n_findings):
    def written(text):
        fitted = formula(f"log(`{text}`)", target=text, units=text, ranges={text: (1, 2)})
        item = findings(
            label=text,
            formula=fitted,
            summary=[text],
            screening=screening([text], groups=[text], note=text),
            stages=[Stage([text], 0.5)],
            scale=text,
            groups=np.array([text, "b"] * 100, dtype=object),
            comparisons=[comparison(text, text, text)],
            inflation={text: 2.0},
        )
        lists = {name: [text] for name in ("sources", "warnings", "notes")}
        return render(
            evidence(*[item] * n_findings, counts={text: 1}, settings={text: text}, **lists)
        )

    odd, plain = written(ODD), written("PLAIN")
    assert [tag for tag, _ in odd.tags] == [tag for tag, _ in plain.tags]
    assert odd.texts.count(ODD) == plain.texts.count("PLAIN") > 15


def test_an_undecodable_file_name_is_written(render):
    assert "log\ufffd\ufffd.csv" in render(evidence(sources=["log\udcff\x00.csv"])).texts


@pytest.mark.parametrize("units", ["", "ms"])
def test_the_code_on_the_page_runs(render, tmp_path, monkeypatch, units):
    direction = "minimize" if units else "maximize"
    fitted = formula(f"2*`{ODD}`", ranges={ODD: (1, 3)}, units=units, direction=direction)
    [code] = [t for t in render(evidence(findings(formula=fitted))).texts if "ns.load(" in t]
    monkeypatch.chdir(tmp_path)
    fitted.save("formula.json")
    names = {}
    exec(code, names)
    assert names["surrogate"].inputs == (ODD,) and ("pruner" in names) == (units != "ms")


def test_many_devices_and_inputs(render):
    wide = screening([f"x{index}" for index in range(100)], groups=[None])
    fitted = formula("log(macs)", link="log1p", target="ms", units="ms")
    items = [findings(label=f"phone {i}", formula=fitted, screening=wide) for i in range(3)]
    page = render(evidence(*items, comparisons=[comparison("One formula for all")]))
    anchors = [f"#{section['id']}" for section in page.find("section") if "id" in section]
    assert [link["href"] for link in page.find("a")] == anchors and len(anchors) == 3
    assert {"x99", "The other 85 inputs", "One formula for all"} <= set(page.texts)
    assert "LatencyConstraint" in page.text and "SurrogatePruner" not in page.text


def test_a_constant_with_no_evidence_has_no_empty_sections(render):
    nothing = dict.fromkeys(("stages", "front", "convergence", "comparisons", "notes"), ())
    item = findings(
        formula=formula("0.5", ranges={}),
        verdict="no better than the mean",
        screening=Screening(pooled={}, cells=(), notes=()),
        actual=np.empty(0),
        predicted=np.empty(0),
        groups=None,
        n_refused=0,
        inflation={},
        **nothing,
    )
    page = render(evidence(item, warnings=(), notes=(), sources=(), counts={}, settings={}))
    assert "No formula beats the mean" in page.texts and "ns.load" not in page.text
    assert len(page.find("h2")) == 1 and not page.find("table") and not page.find("svg")


@pytest.mark.parametrize("bad", [NAN, math.inf, 1e300, 0.0])
def test_scores_that_could_not_be_had(render, bad):
    scores = {FORMULA: {"R²": Score(-bad, -bad, bad)}, "ridge": {"RMSE": Score(bad)}}
    item = findings(
        front=front([bad, bad], chosen=0),
        convergence=[Convergence(50, -bad, -bad, True)],
        actual=np.ones(200),
        predicted=np.full(200, bad),
        comparisons=[Comparison(title="t", method="m", scores=scores, parts={"p": {"ridge": bad}})],
        inflation={"macs": bad},
    )
    assert "\N{EN DASH}" in render(evidence(item)).texts


def test_wild_predictions_are_counted_and_leave_the_scale_alone(render):
    predicted = np.r_[1e9, -1e9, NAN, findings().predicted[3:]]
    page = render(evidence(findings(predicted=predicted)))
    assert "beyond it (2)" in page.text and "no finite prediction: 1" in page.text
    assert "0.8" in page.texts and "e+" not in page.text


def test_a_failed_write_names_the_file_and_leaves_nothing(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(OSError, match="taken"):
        write_report(*evidence(), tmp_path / "taken")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


@pytest.mark.parametrize("label", [ODD, "run_$MODEL_$SEED", "cost $5 to $10"])
def test_a_charts_labels_stay_text_whatever_the_users_settings(label):
    def draw(axes):
        axes.plot([1, 2], [0.002, 0.5])
        axes.set(xlabel=label, yscale="log")

    with matplotlib.rc_context({"text.usetex": True}):
        chart = Page(svg(draw))
        assert matplotlib.rcParams["text.usetex"]
    assert {label, "0.01", "0.03"} < set(chart.texts) and not chart.find("script")


def test_rounding_keeps_what_a_reader_needs():
    assert [rounded(x) for x in (123456.7, 0.999961234, -1.0, 0.0)] == [123500, 0.9999612, -1, 0]
    assert [figure(x) for x in (-1e-9, 12.345, 1234.5678)] == ["0.000", "12.35", "1,235"]
