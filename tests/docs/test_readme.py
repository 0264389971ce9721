from tests.manual import run_page
from tests.studies import EPOCHS, follow, rising


def objective(trial):
    return follow(trial, rising(trial.suggest_float("x", 0, 1)))


def test_the_readme(tmp_path):
    names, _ = run_page(
        "README.md",
        tmp_path,
        names={"objective": objective, "epochs": EPOCHS},
        shorten={"nas-surrogate demo": "nas-surrogate demo --trials 5 --epochs 1"},
    )
    assert names["study"].best_params["x"] > 0.9
    assert "Cutting trials short saved" in (tmp_path / "search.html").read_text(encoding="utf-8")
