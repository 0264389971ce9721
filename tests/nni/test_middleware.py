"""Architecture searches on NNI's in-process engine."""

import copy
import warnings

import nni
import numpy as np
import pandas as pd
import pytest
import torch
from nni.mutable import SampleValidationError
from nni.nas.evaluator import FunctionalEvaluator
from nni.nas.execution import SequentialExecutionEngine
from nni.nas.experiment import NasExperiment, NasExperimentConfig
from nni.nas.hub.pytorch import NasBench201
from nni.nas.nn.pytorch import LayerChoice, ModelSpace, MutableConv2d, MutableLinear, Repeat
from nni.nas.oneshot.pytorch.profiler import RangeProfilerFilter
from nni.nas.space import ModelStatus, RawFormatModelSpace, SimplifiedModelSpace
from nni.nas.strategy import DARTS, TPE, GridSearch, Random, RandomOneShot, RegularizedEvolution
from nni.nas.strategy.middleware import Chain, Filter
from torch import nn

import nas_surrogate as ns
from nas_surrogate.logs.nni_log import read_nni_log
from nas_surrogate.nni import LatencyProfiler, SurrogateGate, constraint_filter, explain, report
from tests.nni_searches import repickled
from tests.studies import formula

SHAPE = (3, 32, 32)
PHONE = "sm-f926b-cpu"
LIMIT = ns.SizeConstraint(max_params=2500)


class Space(ModelSpace):
    """NNI's own FLOPs profiler fails on this Flatten, which follows a mutable width."""

    def __init__(self):
        super().__init__()
        width = nni.choice("width", [2, 4, 6, 8, 10, 12, 14, 16, 20, 24])

        def block(index):
            kernels = {f"{k}x{k}": MutableConv2d(width, width, k, padding=k // 2) for k in (1, 3)}
            return LayerChoice(kernels, label=f"block{index}")

        self.stem = MutableConv2d(3, width, 3, stride=4)
        self.blocks = Repeat(block, nni.choice("depth", [1, 2, 3]))
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(2), nn.Flatten(), MutableLinear(4 * width, 5)
        )

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def smaller_is_better(model):
    """The opposite of what the prior expects."""
    nni.report_intermediate_result(0.1)
    report(1 / (1 + size(model) / 1000), final=True)


def search(strategy, n_models, space=Space, form=SimplifiedModelSpace, state=None):
    """Run a strategy, and return the models that reached the engine."""
    engine = SequentialExecutionEngine(max_model_count=n_models)
    strategy.initialize(form.from_model(space(), FunctionalEvaluator(smaller_is_better)), engine)
    if state is not None:
        strategy.load_state_dict(state)
    strategy.run()
    return list(engine.list_models())


def limited_and_gated():
    return Chain(Random(seed=0), constraint_filter(LIMIT, SHAPE), SurrogateGate())


def in_experiment(folder, n_models, chain=None, resume=False):
    """Run an experiment without a manager, and return its decisions."""
    config = NasExperimentConfig("sequential", "simplified")
    config.execution_engine.max_model_count = n_models
    config.experiment_working_directory = folder / "experiments"
    evaluator = FunctionalEvaluator(smaller_is_better)
    experiment = NasExperiment(Space(), evaluator, chain or limited_and_gated(), config, id="ours")
    try:
        experiment.resume() if resume else experiment.run()
    finally:
        experiment.stop()
    return explain(experiment)


@pytest.mark.parametrize(
    ("strategy", "form"),
    [
        (Random(seed=0), SimplifiedModelSpace),
        (Random(seed=0), RawFormatModelSpace),
        (
            RegularizedEvolution(population_size=4, sample_size=2, mutation_prob=0.4, seed=0),
            SimplifiedModelSpace,
        ),
    ],
)
def test_no_model_that_breaks_a_limit_is_submitted(strategy, form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    link = constraint_filter([LIMIT], SHAPE)
    sizes = [
        size(model.executable_model()) for model in search(Chain(strategy, link), 10, form=form)
    ]
    table = explain(link)
    assert len(sizes) == 10 and max(sizes) <= 2500
    assert list(table["params"][table["state"] == "COMPLETE"]) == sizes
    assert table["params"][table["decision"] == "infeasible"].min() > 2500
    assert [path.name for path in tmp_path.rglob("*")] == ["home"]


def test_a_hub_space_is_held_to_a_latency_limit():
    def space():
        return NasBench201(stem_out_channels=16, num_modules_per_stack=1)

    profiler = LatencyProfiler(space(), SHAPE, PHONE)
    link = constraint_filter({"max_ms": 11, "device": PHONE, "risk": 0.5}, SHAPE)
    with warnings.catch_warnings(action="ignore"):
        models = search(Chain(Random(seed=0), link), 3, space)
        predicted = [profiler.profile(sample) for sample in explain(link)["parameters"]]
    assert list(explain(link)["ms"]) == predicted
    assert max(map(profiler.profile, models)) <= 11 < max(predicted)


@pytest.mark.parametrize(("strategy", "count"), [(Random(seed=0), 15), (GridSearch(seed=0), 15)])
def test_an_impossible_limit_ends_the_search_with_the_nearest_miss(strategy, count):
    link = constraint_filter(ns.SizeConstraint(max_params=10), SHAPE, max_infeasible=count)
    with pytest.warns(UserWarning, match=f"{count} proposals in a row.*nearest miss") as caught:
        assert search(Chain(strategy, link), 5) == []
    assert f"{explain(link)['params'].min():,.0f} parameters" in str(caught[0].message)


def test_tpe_can_be_given_a_result_for_each_model_that_is_turned_away(monkeypatch):
    monkeypatch.setattr("nni.nas.strategy.hpo.time.sleep", lambda seconds: None)
    tpe, link = TPE("maximize", seed=0), constraint_filter(LIMIT, SHAPE, metric_for_invalid=0.0)
    chain = Chain(tpe, link)
    search(chain, 8)
    n_infeasible = (explain(link)["decision"] == "infeasible").sum()
    assert [record.loss for record in tpe.tuner._history["width",]].count(0) == n_infeasible > 0
    assert len(list(chain.list_models())) == 8


def test_a_limit_that_can_check_no_model_raises():
    limit = ns.CustomConstraint("energy", lambda model: float("nan"), 1)
    with pytest.raises(ValueError, match=r"No model of this search can be checked.*energy"):
        search(Chain(Random(seed=0), constraint_filter(limit, SHAPE, max_infeasible=60)), 5)


def test_a_wrong_input_shape_raises():
    with pytest.raises(ValueError, match=r"1, 32, 32"):
        search(Chain(Random(seed=0), constraint_filter(LIMIT, (1, 32, 32))), 5)


def test_the_gate_learns_from_finished_models_what_to_reject():
    gated, drawn = [], []
    for seed in range(3):
        gate = SurrogateGate(SHAPE)
        search(Chain(Random(seed=seed), gate), 25)
        table = explain(gate)
        is_rejected = table["decision"] == "rejected"
        assert is_rejected.mean() <= 0.7
        assert "trained trials" in table["reason"][is_rejected].iloc[-1]
        # Without the gate, the strategy's first 25 would have been trained.
        gated += list(table["params"][~is_rejected][10:25])
        drawn += list(table["params"][10:25])
    assert np.median(gated) < 0.7 * np.median(drawn)


@pytest.mark.parametrize("order", [1, -1])
def test_filter_and_gate_share_one_record_in_either_order(order):
    links = [constraint_filter(LIMIT, SHAPE), Filter(lambda model: True), SurrogateGate()]
    evolution = RegularizedEvolution(population_size=6, sample_size=3, mutation_prob=0.4, seed=0)
    models = search(Chain(evolution, *links[::order]), 12)
    table = explain(links[0])
    pd.testing.assert_frame_equal(table, explain(links[2]))
    trained = table[table["state"] == "COMPLETE"]
    assert list(trained["parameters"]) == [model.sample for model in models]
    assert list(trained["value"]) == [model.metric for model in models]
    assert trained["params"].max() <= 2500 and "infeasible" in set(table["decision"])


def test_a_result_counts_if_it_comes_after_the_end_but_not_after_a_failure():
    engine, gate = SequentialExecutionEngine(), SurrogateGate()
    engine.submit_models = lambda *models: None  # The events come later, as from a manager.
    gate.set_engine(engine)
    space = SimplifiedModelSpace.from_model(Space())
    late, failed = space.random(), space.random()
    gate.submit_models(late, failed)
    engine.dispatch_model_event("training_end", model=late, status=ModelStatus.Trained)
    engine.dispatch_model_event("final_metric", model=late, metric={"default": 0.5})
    engine.dispatch_model_event("final_metric", model=failed, metric=0.9)
    engine.dispatch_model_event("training_end", model=failed, status=ModelStatus.Failed)
    table = explain(gate)
    assert list(table["state"]) == ["COMPLETE", "FAIL"] and table["value"].max() == 0.5


def test_a_chain_restored_from_its_state_goes_on_as_an_unbroken_one():
    first, second = limited_and_gated(), copy.deepcopy(limited_and_gated())
    before = search(first, 6)
    after = search(second, 3, state=first.state_dict())
    trained = explain(second[2]).query("state == 'COMPLETE'")
    assert list(trained["parameters"]) == [model.sample for model in before + after]
    assert list(trained["number"]) == sorted(set(trained["number"]))


def test_pickled_links_name_only_public_things_and_still_share_their_trials():
    links = [constraint_filter(LIMIT, SHAPE), SurrogateGate(max_reject_rate=0.5)]
    links, names = repickled(links)
    assert names == {"constraint_filter", "SurrogateGate", "SizeConstraint"}
    search(Chain(Random(seed=0), *links), 3)
    copies = copy.deepcopy(links)
    assert copies[0]._state is copies[1]._state is not links[0]._state
    pd.testing.assert_frame_equal(explain(copies[1]), explain(links[0]))
    assert "infeasible" in set(explain(copies[1])["decision"]) and "=0.5" in copies[1].extra_repr()


def test_a_state_that_is_loaded_beforehand_is_kept_by_the_experiment(tmp_path):
    first, second = limited_and_gated(), limited_and_gated()
    search(first, 3)
    second.load_state_dict(first.state_dict())
    table = in_experiment(tmp_path, 2, second)
    assert (table["state"] == "COMPLETE").sum() == 5 and table["number"].is_unique


def test_an_experiment_that_is_run_anew_under_an_old_id_starts_afresh(tmp_path):
    before = in_experiment(tmp_path, 3)
    pd.testing.assert_frame_equal(in_experiment(tmp_path, 3), before)
    kept = (tmp_path / "experiments" / "ours" / "checkpoint").glob("nas-surrogate.1/*.json")
    assert len(list(kept)) == len(before)


def test_the_gate_says_so_if_a_space_runs_out_with_rejected_models_untrained(caplog):
    class Widths(ModelSpace):
        def __init__(self):
            super().__init__()
            self.conv = MutableConv2d(3, nni.choice("width", list(range(1, 31))), 3)

        def forward(self, x):
            return self.conv(x)

    gate = SurrogateGate(surrogate=formula("-width", width=(1, 30)))
    n_trained = len(search(Chain(Random(seed=0), gate), 100, Widths))
    assert f"{30 - n_trained} feasible" in caplog.text


@pytest.mark.filterwarnings("ignore:Environment variable TORCH_FORCE")
def test_an_experiment_without_a_manager_keeps_its_decisions_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # For NNI's own checkpoint.

    before, after = in_experiment(tmp_path, 4), in_experiment(tmp_path, 7, resume=True)
    pd.testing.assert_frame_equal(after[: len(before)], before, check_dtype=False)
    log = read_nni_log(tmp_path / "experiments" / "ours")
    complete = [trial for trial in log.trials if trial.state == "complete"]
    assert len(complete) == 7 and log.objectives == {"default": "maximize"}
    for trial in complete:
        assert trial.results == {"default": 1 / (1 + trial.features["nn_total_params"] / 1000)}
        assert trial.curve == {1: 0.1} and trial.params.keys() >= {"width", "depth", "block0"}
    assert sum(not trial.is_feasible for trial in log.trials) == sum(after["gate"] == "infeasible")


@pytest.mark.filterwarnings("ignore:.*(cannot be trusted|out of range)")
def test_the_profiler_predicts_the_sampled_model_and_works_with_the_range_filter():
    space, device = Space(), ns.load(PHONE)
    profiler = LatencyProfiler(space, SHAPE, PHONE)
    sample = {"width": 8, "depth": 2, "block0": "3x3", "block1": "1x1", "block2": "3x3"}
    limit = device.predict_ms(ns.extract_features(space.freeze(sample), SHAPE))
    assert profiler.profile(sample) == limit
    in_range = RangeProfilerFilter(profiler, max=limit)
    assert in_range(sample | {"width": 4}) and not in_range(sample | {"width": 24})
    models = search(Chain(Random(seed=0), Filter(in_range)), 5)
    features = [ns.extract_features(model.executable_model(), SHAPE) for model in models]
    assert len(models) == 5 and max(map(device.predict_ms, features)) <= limit


@pytest.mark.filterwarnings("ignore:.*(cannot be trusted|out of range)")
def test_the_profiler_needs_only_the_choices_that_the_model_uses():
    profiler, sample = LatencyProfiler(Space(), SHAPE, PHONE), {"width": 8, "block0": "3x3"}
    whole = sample | {"depth": 1, "block1": "3x3", "block2": "3x3"}
    assert profiler.profile(sample | {"depth": 1}) == profiler.profile(whole)
    with pytest.raises(SampleValidationError, match="block1"):
        profiler.profile(sample | {"depth": 2})


def test_the_profiler_says_once_when_models_are_out_of_range():
    profiler, space = LatencyProfiler(Space(), (3, 8, 8), PHONE), Space()
    with pytest.warns(UserWarning, match="cannot be trusted") as caught:
        for _ in range(3):
            space.random(memo=(sample := {}))
            profiler.profile(sample)
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore")
def test_one_shot_strategies_take_the_profiler_but_no_chain():
    from nni.nas.evaluator.pytorch import Classification, DataLoader

    def evaluator():
        data = DataLoader([(torch.randn(SHAPE), index % 5) for index in range(8)], batch_size=2)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        return Classification(
            train_dataloaders=data,
            val_dataloaders=data,
            num_classes=5,
            max_epochs=1,
            export_onnx=False,
            accelerator="cpu",
            **quiet,
        )

    space = Space()
    profiler = LatencyProfiler(space, SHAPE, PHONE)
    sample = {"width": 8, "depth": 2, "block0": "3x3", "block1": "1x1", "block2": "3x3"}
    limit = profiler.profile(sample)
    strategy = RandomOneShot(filter=RangeProfilerFilter(profiler, max=limit))
    strategy(RawFormatModelSpace.from_model(space, evaluator()), SequentialExecutionEngine())
    sampled = [strategy.oneshot_module.resample() for _ in range(5)]
    assert max(map(profiler.profile, sampled)) <= limit
    chain = Chain(DARTS(), constraint_filter(LIMIT, SHAPE))
    with pytest.raises(TypeError, match="One-shot"):
        chain(RawFormatModelSpace.from_model(Space(), evaluator()), SequentialExecutionEngine())
