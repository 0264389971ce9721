import sys

import numpy as np
import pytest

from nas_surrogate.formula.parser import parse
from nas_surrogate.symbolic.domain import Domain
from nas_surrogate.symbolic.engine import Deadline, EngineTask, OperonEngine
from nas_surrogate.symbolic.fitting import WeightedSample, tune
from nas_surrogate.symbolic.front import ParetoFront, TermLibrary
from nas_surrogate.symbolic.shapes import of_unit_size
from nas_surrogate.symbolic.staged import StagedSearch


def sample_of(text, names="abc", *, n_rows=300, noise=0.0):
    rng = np.random.default_rng(0)
    columns = {name: rng.uniform(0.5, 3, n_rows) for name in names}
    target = parse(text).evaluate(columns) + rng.normal(0, noise, n_rows)
    return WeightedSample(columns, target, np.full(n_rows, 1 / n_rows), n_rows)


def run(sample, ranked, *, n_rounds=0, deadline=None, is_cost=False):
    search = StagedSearch(
        sample=sample,
        domain=Domain(sample.columns),
        engine=OperonEngine(),
        deadline=deadline or Deadline(),
        seed=[0],
        always=[],
        ranked=ranked,
        kept=ranked,
        max_nodes=30,
        n_iterations=5,
        n_rounds=n_rounds,
        is_cost=is_cost,
    )
    search.run()
    return search


def task_of(sample, **options):
    columns = {f"x{index}": x for index, x in enumerate(sample.columns.values())}
    defaults = {"max_nodes": 20, "n_iterations": 100, "seed": 1}
    return EngineTask(columns=columns, target=sample.target, **{**defaults, **options})


def test_operon_is_repeatable_and_its_trees_are_read_in_the_right_order():
    # Division does not commute, so swapped operands could not fit.
    task = task_of(sample_of("a/b", "ab"))
    front = OperonEngine().search(task)
    assert front == OperonEngine().search(task)
    assert min(np.std(found.evaluate(task.columns) - task.target) for found in front) < 0.01


def test_operon_returns_nothing_after_its_deadline():
    assert OperonEngine().search(task_of(sample_of("a"), deadline=0.0)) == []


def test_a_missing_operon_names_both_ways_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyoperon.sklearn", None)
    with pytest.raises(ImportError, match=r'\[refit\].*platforms.*engine="pysr"'):
        OperonEngine()


@pytest.mark.parametrize(
    ("truth", "start"),
    [
        ("3*a^1.7 - 2/(b + 0.4)", "2.5*a^1.6 - 1.5/(b + 0.5)"),
        ("2e-9*exp(-0.8*a) + 1e-9*sqrt(b + 2)", "1e-9*exp(-1*a) + 2e-9*sqrt(b + 1)"),
        ("log(0.3 + abs(a - 1.5)) + square(b - 2)", "log(0.5 + abs(a - 1.4)) + square(b - 1.5)"),
    ],
)
def test_tuning_finds_the_constants(truth, start):
    sample = sample_of(truth)
    assert sample.error(tune(parse(start), sample, n_steps=60)) < 1e-10 * sample.variance


def test_a_pole_between_the_rows_is_refused_though_the_fit_is_exact():
    a = np.r_[np.linspace(0, 0.9, 30), np.linspace(1.1, 2, 30)]
    sample = WeightedSample({"a": a}, 1 / (a - 1), np.full(60, 1 / 60), 60)
    front = ParetoFront(sample, Domain(sample.columns), 30)
    front.offer(parse("1/(a - 1)"))
    assert ([point.n_nodes for point in front.points()], front.n_refused) == ([1], 1)


@pytest.mark.parametrize(
    ("text", "sizes"), [("a + b + c", [3, 5]), ("a + b + c + d + f", [3, 5, 6])]
)
def test_the_third_stage_runs_only_if_the_second_gained(text, sizes):
    stages = run(sample_of(text, "abcdef", noise=0.1), list("abcdef")).stages
    assert [len(stage.inputs) for stage in stages[:-1]] == sizes


def test_an_input_that_screening_missed_is_found_in_the_residuals():
    search = run(sample_of("5*a + 0.3*c", noise=0.02), ["a"], n_rounds=1)
    assert set(search.front.points()[-1].expression.inputs) == {"a", "c"}


def test_twins_do_not_fill_a_stage():
    sample = sample_of("a + b + c")
    sample.columns["flops"] = 2 * sample.columns["a"]
    assert run(sample, ["a", "flops", "b", "c"]).stages[0].inputs == ("a", "b", "c")


def test_a_time_is_found_as_a_sum_of_costs():
    sample = sample_of("log(0.2 + 3*a + 0.5*b*c)")
    assert run(sample, list("abc"), is_cost=True).front.points()[-1].error < 1e-10


def test_with_no_time_there_is_still_a_formula():
    search = run(sample_of("2*log(a) + b"), list("abc"), n_rounds=4, deadline=Deadline(0.0))
    assert (search.n_from_engine, search.stages[-1].r2) == (0, pytest.approx(1))


def front_of(sample, terms, max_nodes, domain=None):
    front = ParetoFront(sample, domain or Domain(sample.columns), max_nodes)
    front.add_terms(parse(term).nodes for term in terms)
    front.recombine(n_tuned=1)
    return front


def test_a_weight_near_one_is_given_up_for_another_term():
    front = front_of(sample_of("5*a - 1.05*b + 8*c + 30"), "abc", 11)
    assert set(front.points()[-1].expression.inputs) == {"a", "c"}
    front.squeeze()
    best = front.points()[-1]
    assert (best.n_nodes, set(best.expression.inputs)) == (11, {"a", "b", "c"})
    assert best.error < 0.01


def test_a_term_is_fragile_if_it_would_spike_at_a_new_mix_of_the_inputs():
    rng = np.random.default_rng(0)
    a = np.exp(rng.normal(size=60))
    b = a * rng.uniform(1, 2, 60)
    sample = WeightedSample(
        {"a": a, "b": b}, a / b + rng.normal(0, 0.1, 60), np.full(60, 1 / 60), 60
    )
    library = TermLibrary(sample, Domain(sample.columns))
    # On the rows both are tame, as a and b rise together there.
    ratio, alone = (library.fragility(parse(text).nodes) for text in ("a/b", "log(a)"))
    assert alone < 0.05 < 10 < ratio


def test_a_larger_formula_must_fit_better_and_not_only_be_tamer():
    rng = np.random.default_rng(0)
    a = np.r_[rng.uniform(0.5, 1.5, 297), 10, 11, 12]
    sample = WeightedSample({"a": a}, a * a + rng.normal(0, 0.1, 300), np.full(300, 1 / 300), 300)
    front = ParetoFront(sample, Domain(sample.columns), 30)
    front.offer(parse("square(a)"))
    small = front.points()[-1]
    front._best[20] = small._replace(n_nodes=20, cost=small.error)
    assert small.cost > 1.3 * small.error
    assert front.points()[-1] == small


def test_a_rate_is_also_offered_as_its_distance_from_one():
    gaps = 10 ** np.random.default_rng(0).uniform(-4, -0.1, 200)
    sample = WeightedSample({"beta": 1 - gaps}, np.log(gaps), np.full(200, 1 / 200), 200)
    assert run(sample, ["beta"], deadline=Deadline(0.0)).stages[-1].r2 == pytest.approx(1)


def test_two_epochs_are_carried_on_by_their_logarithm():
    epoch = np.tile([1.0, 5.0], 30)
    sample = WeightedSample({"epoch": epoch}, np.log(epoch), np.full(60, 1 / 60), 60)
    front = front_of(sample, ["epoch", "log(epoch)"], 30, Domain({"epoch": np.r_[epoch, 50]}))
    front.trim(n_tried=3)
    assert front.points()[-1].expression.evaluate({"epoch": 50}) == pytest.approx(np.log(50))


@pytest.mark.parametrize("text", ["exp(-420*a)", "0*a", "1e200*a"])
def test_a_term_of_any_size_can_be_offered_to_an_engine(text):
    sample = sample_of("a")
    assert np.abs(sample.predict(of_unit_size(parse(text), sample))).max() < 10
