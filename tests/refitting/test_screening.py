import math

import numpy as np
import pytest

from nas_surrogate.refitting.screening import screen

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def columns(rng, n, names="abc"):
    return {name: rng.random(n) for name in names}


def run(inputs, target, group=None, epoch=None, **options):
    group = None if group is None else np.array(group, dtype=object)
    return screen(inputs, target, group=group, epoch=epoch, **{"seed": 0} | options)


def curves(inputs, n_epochs):
    n = len(inputs["a"])
    epoch = np.tile(np.arange(1.0, n_epochs + 1), n)
    return {name: np.repeat(column, n_epochs) for name, column in inputs.items()}, epoch


def said(found, text):
    return any(text in note for note in found.notes)


@pytest.mark.parametrize("quick", [False, True])
def test_a_line_and_a_valley_are_kept_in_order_of_strength(rng, quick):
    x = columns(rng, 300, ["noise", "valley", "line"])
    y = 1.5 * x["line"] + 4 * (x["valley"] - 0.5) ** 2 + rng.normal(0, 0.1, 300)
    found = run(x | {"fixed": np.ones(300)}, y, quick=quick)
    assert found.ranked == ("line", "valley", "noise", "fixed")
    assert found.kept == found.significant == ("line", "valley")
    assert "chance" in found.pooled["noise"].reason and "vary" in found.pooled["fixed"].reason
    assert math.isnan(found.pooled["line"].i_squared)


def test_a_wave_that_only_mic_sees_survives_the_correction_for_many_inputs(rng):
    x = columns(rng, 300, "abcdefghijklmnopqrst")
    found = run(x, np.cos(12 * np.pi * x["a"]))
    assert found.kept == ("a",) and found.pooled["a"].mic > 0.9 > 0.2 > found.pooled["a"].dcor


def test_noise_is_rarely_kept_although_it_looks_strong(rng):
    studies = [run(columns(rng, 40, "abcdefgh"), rng.lognormal(size=40)) for _ in range(40)]
    assert all(max(item.mic for item in found.pooled.values()) > 0.2 for found in studies)
    assert sum(bool(found.kept) for found in studies) <= 2


def test_a_weak_dependence_is_significant_but_not_kept(rng):
    x = columns(rng, 4000, "a")
    found = run(x, 0.4 * x["a"] + rng.normal(size=4000), quick=True)
    assert found.significant == ("a",) and found.kept == ()
    assert said(found, "MIC used a random")


@pytest.mark.parametrize("n_runs", [12, 40])
def test_epochs_of_one_run_are_not_counted_as_evidence(rng, n_runs):
    x, epoch = curves(columns(rng, n_runs, "abcy"), 200)
    found = run(x, x.pop("y") + np.log(epoch), epoch=epoch)
    assert found.significant == ()
    assert {cell.n_rows for cell in found.cells} == {n_runs}
    assert said(found, "Of 200 epochs, screening used " + ("200" if n_runs < 30 else "1, 14, 200"))
    assert said(found, "only strong dependence") == (n_runs < 30)


def test_an_input_that_matters_only_late_is_kept_and_survivors_weigh_less(rng):
    x, epoch = curves(columns(rng, 300, "abc"), 3)
    y = np.where(epoch == 3, x["a"], x["b"])
    alive = (epoch < 3) | (x["c"] < 0.15)
    found = run({name: x[name][alive] for name in "ab"}, y[alive], epoch=epoch[alive])
    assert found.kept == ("b", "a") and "at epoch 3" in found.pooled["a"].reason
    assert found.pooled["a"].dcor < 0.25 and said(found, "survivors")


@pytest.mark.parametrize("n_epochs", [8, 150])
def test_trials_that_each_end_at_another_epoch_are_merged_without_its_trend(rng, n_epochs):
    x, epoch = columns(rng, 300), rng.integers(1, n_epochs + 1, 300).astype(float)
    found = run(x, x["a"] + 9 * np.log(epoch) + rng.normal(0, 0.1, 300), epoch=epoch)
    assert found.kept == ("a",) and found.pooled["a"].dcor > 0.8
    assert {(cell.epoch, cell.n_rows) for cell in found.cells} == {(None, 300)}
    assert said(found, "one row per run")


def test_a_difference_between_groups_is_no_dependence(rng):
    level = np.repeat([0.0, 1.0], 100)
    x = {"classes": level, "shifted": level + rng.random(200)}
    found = run(x, 5 * level + rng.random(200), group=level.astype(str))
    assert found.significant == ()
    assert [(c.input, c.group) for c in found.cells] == [("shifted", "0.0"), ("shifted", "1.0")]


def test_the_heterogeneity_gate_and_when_it_is_skipped(rng):
    x = {name: np.tile(column, 3) for name, column in columns(rng, 300, "abcn").items()}
    group = np.repeat(["p", "q", "r"], 300)
    y = x["a"] + x["b"] + np.where(group == "p", x["c"], x.pop("n"))
    found = run(x, y, group=group)
    assert set(found.kept) == {"a", "b"} and "c" in found.significant
    assert found.pooled["c"].i_squared > 0.9 and "between groups" in found.pooled["c"].reason
    del x["b"]
    found = run(x, y, group=group)
    assert found.kept == ("a", "c") and said(found, "gate was skipped")


def test_small_groups_are_screened_together(rng):
    x, level = columns(rng, 300), np.repeat(np.arange(30.0), 10)
    found = run(x, 100 * level + (1 + level) * x["b"], group=level.astype(str))
    assert found.kept == ("b",) and said(found, "30 smallest groups")


def test_a_lone_small_group_is_left_out_by_name(rng):
    x = columns(rng, 45)
    found = run(x, x["a"], group=["big"] * 40 + ["tiny"] * 5)
    assert {cell.group for cell in found.cells} == {"big"} and said(
        found, "5 separate runs in tiny"
    )


@pytest.mark.parametrize("n", [0, 1, 5])
def test_too_few_rows_keep_nothing(rng, n):
    x = columns(rng, n)
    found = run(x, x["a"], epoch=np.ones(n))
    assert found.ranked == ("a", "b", "c") and found.kept == found.cells == ()


def test_no_inputs_or_a_constant_target(rng):
    assert run({}, rng.random(40), epoch=np.arange(40.0)).ranked == ()
    assert run(columns(rng, 40), np.ones(40)).significant == ()


def test_a_seed_fixes_the_subsample(rng):
    x = columns(rng, 30_000)
    y = x["a"] + rng.random(30_000)
    first, again, other = (run(x, y, seed=seed, quick=True) for seed in (1, 1, 2))
    assert first.cells == again.cells != other.cells
    assert first.cells[0].n_rows < 30_000 and said(first, "dCor and Spearman used a random")
