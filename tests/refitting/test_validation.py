import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import r2_score

from nas_surrogate.formula.parser import parse
from nas_surrogate.refitting import splits
from nas_surrogate.refitting.baselines import trial_order
from nas_surrogate.refitting.gather import gather
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.refitting.scoring import SPEARMAN_OF_GOOD, GoodRanks, Scorer
from nas_surrogate.refitting.searches import LENGTHS, Convergence, SearchBudget, choose_length
from nas_surrogate.refitting.validation import (
    Comparison,
    HeldOut,
    choose_by_rank,
    choose_size,
    shrunk,
)
from nas_surrogate.refitting.verdict import describe_input_size, judge, variance_inflation
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.front import ParetoPoint


def curves(n_trials=120, n_epochs=4, **options):
    rng = np.random.default_rng(0)
    trials = pd.DataFrame({"trial": range(n_trials), "x": rng.uniform(size=n_trials)})
    trials["model"] = [f"m{number % 30}" for number in range(n_trials)]
    trials["family"] = [f"f{number % 3}" for number in range(n_trials)]
    trials["dataset"] = ["rare" if number % 8 == 0 else "usual" for number in range(n_trials)]
    table = trials.merge(pd.DataFrame({"epoch": range(1, n_epochs + 1)}), how="cross")
    table["accuracy"] = 0.5 * table["x"] + 0.1 * table["epoch"]
    return Problem.of(gather(table, features=["x", "epoch"], **options))


def test_no_architecture_is_on_both_sides_of_a_fold_and_every_row_is_tested_once():
    problem = curves()
    folds = splits.cross_validation(problem, 0).splits
    models = problem.rows.architecture
    assert not any(set(models[fold.train]) & set(models[fold.test]) for fold in folds)
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(len(problem)))


def test_each_holdout_leaves_out_what_it_says():
    problem = curves(n_trials=240, group="dataset")
    rows = problem.rows
    by_dataset, late, by_family = splits.holdouts(problem, 0)
    for scheme, labels in ((by_dataset, rows.group), (by_family, rows.family)):
        assert [split.name for split in scheme.splits] == sorted(set(labels))
        for split in scheme.splits:
            assert set(labels[split.test]) == {split.name} == set(labels) - set(labels[split.train])
    [split] = late.splits
    assert (set(rows.epoch[split.train]), set(rows.epoch[split.test])) == ({1, 2}, {3, 4})
    assert not set(rows.run[split.train]) & set(rows.run[split.test])


def test_groups_are_standardised_weigh_alike_and_are_thinned_alike():
    problem = curves(group="dataset")
    for group in (0, 1):
        own = problem.group == group
        assert problem.y[own].mean() == pytest.approx(0, abs=1e-12)
        assert (problem.y[own].std(), problem.weights[own].sum()) == pytest.approx((1, 0.5))
    rows = problem.thin(80, 0)
    assert np.bincount(problem.group[rows]).tolist() == [40, 40]


def test_a_long_curve_counts_no_more_than_a_short_one():
    problem = curves()
    cut = Problem.of(
        problem.rows.take(np.flatnonzero((problem.rows.epoch == 1) | (problem.unit < 5)))
    )
    assert np.bincount(cut.rows.run, cut.weights) == pytest.approx(np.full(120, 1 / 120))


def test_diverged_losses_count_as_merely_bad():
    x = np.linspace(0, 1, 100)
    loss = 1 + x
    loss[[80, 97]] = 3.7e12, 8.2e15
    problem = Problem.of(gather({"x": x, "loss": loss}))
    assert problem.link == "log"
    assert np.exp(problem.y.max()) < 4


def test_a_steep_but_smooth_loss_keeps_its_own_scale():
    x = np.random.default_rng(0).laplace(size=200)
    problem = Problem.of(gather({"x": x, "loss": x * x + 1e-3}))
    assert (problem.link, problem.ceiling) == ("identity", None)


def test_intervals_resample_whole_architectures():
    problem = curves()
    rng = np.random.default_rng(0)
    shared = problem.y + rng.normal(0, 0.05, 30)[problem.unit]
    apart = problem.y + rng.normal(0, 0.05, len(problem))
    scorer = Scorer(problem, 0)
    wide, narrow = (scorer.scores(values)["R²"] for values in (shared, apart))
    assert wide.value == pytest.approx(r2_score(problem.y, shared))
    assert wide.low < wide.value < wide.high
    assert wide.high - wide.low > 1.5 * (narrow.high - narrow.low)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("usual", [0.1, 0.17, 0.3])
def test_resamples_in_which_all_trials_score_alike_are_left_out_of_an_interval(usual):
    problem = Problem.of(gather({"x": np.linspace(0, 1, 40), "accuracy": [0.9] + [usual] * 39}))
    scorer, mean = Scorer(problem, 0), np.full(40, problem.mean)
    score = scorer.scores(mean)["R²"]
    assert -1 < score.low <= score.high < 1e-9
    assert scorer.gain(problem.y, mean).low == pytest.approx(1)


def test_rank_correlation_gives_no_credit_for_the_epoch():
    problem = curves()
    scorer, inputs = Scorer(problem, 0), problem.rows.inputs
    assert scorer.scores(inputs["epoch"])["Spearman"].value == pytest.approx(0, abs=1e-6)
    assert scorer.scores(inputs["x"] - inputs["epoch"])["Spearman"].value == pytest.approx(1)


@pytest.mark.parametrize(("target", "sign"), [("accuracy", 1), ("loss", -1)])
def test_the_good_trials_are_the_better_half_and_are_ranked_within_their_fold(target, sign):
    x, noise = np.random.default_rng(0).random((2, 200))
    problem = Problem.of(gather({"x": x, target: sign * x}))
    is_good, fold = x > np.median(x), np.arange(200) % 2
    guess = sign * np.where(is_good, x + noise, -noise)
    score = Scorer(problem, 0).scores(guess)[SPEARMAN_OF_GOOD]
    assert score.value == pytest.approx(spearmanr(x[is_good], (x + noise)[is_good]).statistic)
    assert score.low < score.value < score.high
    scorer = Scorer(problem, 0, fold)
    assert scorer.scores(sign * x + fold)[SPEARMAN_OF_GOOD].value == pytest.approx(1)
    assert scorer.scores(1.0 * sign * is_good)[SPEARMAN_OF_GOOD].value == 0


def test_a_larger_size_is_chosen_only_if_it_clearly_ranks_the_good_trials_better():
    problem = curves()
    good = GoodRanks(problem, np.zeros(len(problem), int))
    front = [ParetoPoint(size, 1 / size, 1 / size, parse("0")) for size in (1, 9, 25)]
    blurred = problem.y + np.random.default_rng(0).normal(0, 0.2, len(problem))

    def chosen(largest):
        agreement = [good.observed * good.of(y) for y in (0 * blurred, blurred, largest)]
        return choose_by_rank(front, np.array(agreement), problem, 1)

    assert [chosen(y) for y in (problem.y, blurred + 1, -problem.y)] == [2, 1, 1]


def test_a_log_that_is_sorted_by_its_target_has_an_order_only_by_its_numbers():
    table = pd.DataFrame(np.random.default_rng(0).random((40, 2)), columns=["x", "accuracy"])
    ranked = table.sort_values("accuracy")
    assert trial_order(Problem.of(gather(table))).tolist() == list(range(40))
    assert trial_order(Problem.of(gather(ranked))) is None
    numbered = Problem.of(gather(ranked.assign(trial=ranked.index)))
    assert trial_order(numbered).tolist() == list(range(40))
    assert numbered.y.tolist() == table.accuracy.tolist()


@pytest.mark.parametrize(
    ("target", "link"),
    [("step_time", "log"), ("trainSeconds", "log"), ("time_series_loss", "identity")],
)
def test_a_time_is_known_by_its_name(target, link):
    x = np.linspace(1, 2, 40)
    assert Problem.of(gather({"x": x, target: x}, target=target, direction="minimize")).link == link


def choose(problem, sizes, training_errors, residuals):
    """The choice among the mean and formulas that miss held-out rows by these residuals."""
    points = zip((1, *sizes), (1.0, *training_errors), strict=True)
    front = [ParetoPoint(size, error, error, parse("0")) for size, error in points]
    predicted = np.array([np.full(len(problem), problem.y.mean()), *(problem.y + residuals)])
    return choose_size(front, predicted, problem, np.ones(len(problem), bool))


def test_the_smallest_size_within_one_standard_error_is_chosen():
    problem = curves()
    rng = np.random.default_rng(0)
    errors = rng.normal(0, 0.01, len(problem))
    residuals = np.array([3 * errors, 1.001 * rng.permutation(errors), errors])
    choice = choose(problem, (5, 15, 25), (0, 0, 0), residuals)
    assert (choice.errors.argmin(), choice.chosen) == (3, 2)


def test_a_wide_standard_error_does_not_give_away_the_gain():
    problem = curves()
    # The errors fall on one architecture each, so the gap is within its standard error.
    residuals = np.array([0.5 * (problem.unit == 0), 0.4 * (problem.unit == 1)])
    assert choose(problem, (5, 25), (0, 0), residuals).chosen == 2


@pytest.mark.parametrize(("errors", "chosen"), [((0.04, 0.039, 0.01), 3), ((0.04, 0.02, 0.01), 1)])
def test_a_lucky_size_is_judged_with_those_like_it(errors, chosen):
    problem = curves()
    noise = np.random.default_rng(0).normal(0, 0.01, len(problem))
    assert choose(problem, (9, 11, 25), errors, np.outer((1, 3, 1.5), noise)).chosen == chosen


def test_effects_that_held_out_rows_halve_are_halved():
    problem = curves()
    doubled = np.array([problem.y - problem.y.mean()])
    assert choose(problem, [9], [0.8], doubled).factors[1] == pytest.approx(0.5)
    assert choose(problem, [9], [0.0], doubled).factors[1] == 1
    assert shrunk(parse("4*x + 1"), 0.5, 3.0) == parse("2*x + 2")
    assert shrunk(parse("log(x + 1)"), 0.5, 3.0) == parse("log(x + 1)")


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([(0.5, 0.48), (0.6, 0.57), (0.8, 0.65)], 100),
        ([(0.9, 0.5), (0.7, 0.6), (0.9, 0.7)], 100),
        ([(0.5, 0.5), (0.5, 0.5), (0.5, 0.5)], 50),
    ],
)
def test_the_length_is_the_best_that_does_not_overfit(scores, expected):
    tried = [Convergence(n, *pair, False) for n, pair in zip(LENGTHS, scores, strict=False)]
    assert [one.n_iterations for one in choose_length(tried) if one.is_chosen] == [expected]


def test_more_time_buys_longer_searches():
    short, long = (
        SearchBudget(seconds=s, n_rows=2000, seconds_per_iteration=0.0026) for s in (1, 60)
    )
    assert short.lengths()[-1] < 50
    assert long.lengths() == list(LENGTHS)


@pytest.mark.parametrize(("tie", "words"), [(0, "is not confounded"), (1, "is confounded")])
def test_confounded_input_size_is_reported(tie, words):
    rng = np.random.default_rng(0)
    height = rng.choice([32.0, 64, 96], 200)
    layers = tie * height + rng.uniform(10, 20, 200)
    problem = Problem.of(gather({"height": height, "layers": layers, "ms": height * layers}))
    inflation = variance_inflation(problem, Domain(problem.rows.inputs))
    assert words in describe_input_size(problem, inflation)[0]


@pytest.mark.parametrize(
    ("has_dependence", "expected"), [(True, "uncertain"), (False, "no better than the mean")]
)
def test_a_likely_gain_is_kept_only_if_screening_agrees(has_dependence, expected):
    problem = curves()
    mean = np.full(len(problem), problem.y.mean())
    # Right for most architectures, and far off for one.
    predicted = {"formula": problem.y + 0.63 * (problem.unit == 0), "Mean": mean}
    scorer = Scorer(problem, 0)
    scores = {name: scorer.scores(values) for name, values in predicted.items()}
    held_out = HeldOut(problem, predicted, scorer, Comparison("", "", scores), 0 * problem.unit)
    assert judge(held_out, is_constant=False, has_dependence=has_dependence).name == expected
