import json

from tests.manual import run_page
from tests.studies import add_curves, new_study, rising


def test_the_report_page(tmp_path):
    study = new_study(storage=f"sqlite:///{tmp_path}/study.db")
    add_curves(study, [rising(0.3), rising(0.8)])
    names, output = run_page("docs/report.md", tmp_path, names={"study": study})
    assert (
        json.loads(output[output.index("\n{\n") :])["best"]["summary"]
        == (names["facts"]["best"]["summary"])
    )
    assert "Trial 1 is the best" in (tmp_path / "search.html").read_text(encoding="utf-8")
