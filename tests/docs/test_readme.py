from torch import nn

from tests.manual import run_page


def build_model(params):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, params["units"]))


def test_the_readme(tmp_path, still_clock):
    names, _ = run_page(
        "README.md",
        tmp_path,
        names={"build_model": build_model, "train_one_epoch": lambda model, lr: lr},
        shorten={
            "nas-surrogate demo": "nas-surrogate demo --trials 5 --epochs 1",
            "timeout=night": "n_trials=30",
        },
    )
    assert names["winner"].params["lr"] > 0.9 * 0.3
    assert names["winner"].params["units"] * (64 + 1) <= 50_000
    assert "Cutting trials short saved" in (tmp_path / "search.html").read_text(encoding="utf-8")
