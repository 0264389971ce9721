import json
import math

import numpy as np
import optuna
import pytest
from nni.common.hpo_utils import deformat_parameters, format_parameters, format_search_space
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from nas_surrogate.logs.nni_metrics import flatten
from nas_surrogate.logs.nni_store import StoredProposal
from nas_surrogate.nni._space import SearchSpace

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def spec(kind, *values):
    return {"_type": kind, "_value": list(values)}


NORM = spec("choice", {"_name": "batch"}, {"_name": "group", "n": spec("randint", 1, 5)})
CONV = {"_name": "conv", "kernel": spec("choice", 5, 1, 3), "norm": NORM}
CASES = {
    "act": (spec("choice", "relu", 0, None), CategoricalDistribution(["relu", 0, None])),
    "shape": (spec("choice", (1, 3), [3.0, 0.5]), CategoricalDistribution(["[1, 3]", "[3, 0.5]"])),
    "opt": (spec("choice", {"b": 1, "a": 2}), CategoricalDistribution(['{"a": 2, "b": 1}'])),
    "layer": (spec("choice", {"_name": "none"}, CONV), CategoricalDistribution(["none", "conv"])),
    "n": (spec("randint", 2, 7), IntDistribution(2, 6)),
    "x": (spec("uniform", -1, 1), FloatDistribution(-1, 1)),
    "lr": (spec("loguniform", "1e-4", 0.1), FloatDistribution(1e-4, 0.1, log=True)),
    "even": (spec("quniform", 0.1, 0.7, 0.1), FloatDistribution(0.1, 0.7, step=0.1)),
    "uneven": (spec("quniform", 2, 10, 5), FloatDistribution(2, 10)),
    "units": (spec("qloguniform", 1, 100, 10), FloatDistribution(1, 100, log=True)),
    "z": (spec("normal", 1, 2), FloatDistribution(-5, 7)),
    "qz": (spec("qnormal", 0, 0.11, 0.1), FloatDistribution(-0.3, 0.3, step=0.1)),
    "decay": (spec("lognormal", 0, 1), FloatDistribution(math.exp(-3), math.exp(3), log=True)),
    "size": (spec("qlognormal", 4, 0.5, 10), FloatDistribution(10, math.exp(5.5), log=True)),
}
SPACE = {name: case[0] for name, case in CASES.items()}


def draw_parameters(given, suggest):
    """What a trial receives, if each value is suggested only when it is looked up."""
    space = SearchSpace(given)

    class Suggested(dict):
        def __missing__(self, name):
            return suggest(name, space.distributions[name])

    return space.nested(Suggested())


@pytest.fixture(scope="module")
def draws():
    """Pairs of an Optuna trial and the parameters that were drawn through it."""
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    trials = [study.ask() for _ in range(100)]
    return [(trial, draw_parameters(SPACE, trial._suggest)) for trial in trials]


def test_each_type_has_its_distribution_and_only_active_parameters_are_asked_for(draws):
    for trial, _ in draws:
        assert {name: trial.distributions[name] for name in CASES} == {
            name: case[1] for name, case in CASES.items()
        }
    assert {tuple(name for name in trial.params if "." in name) for trial, _ in draws} == {
        (),
        ("layer.kernel", "layer.norm"),
        ("layer.kernel", "layer.norm", "layer.norm.n"),
    }


def test_nni_itself_could_have_drawn_them(draws):
    formatted = format_search_space(SPACE)
    # NNI's own encoding fails on a choice inside an option that was not taken.
    for parameters in (p for _, p in draws if p["layer"]["_name"] == "conv"):
        theirs = deformat_parameters(format_parameters(parameters, formatted), formatted)
        assert flatten(theirs, ["shape"]) == pytest.approx(flatten(parameters, ["shape"]))
        assert list(map(type, theirs.values())) == list(map(type, parameters.values()))
    seen = {name: {p[name] for _, p in draws} for name in ("n", "even", "uneven", "qz")}
    assert seen == {
        "n": {2, 3, 4, 5, 6},
        "even": {0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7},
        "uneven": {2, 5, 10},
        "qz": {-0.3, -0.2, -0.1, 0, 0.1, 0.2, 0.3},
    }


def test_drawn_parameters_come_back_from_a_file_as_they_were_suggested(draws):
    for trial, parameters in draws:
        parameters = json.loads(json.dumps(parameters))
        found = SearchSpace(SPACE).distributions_of(parameters)
        text = json.dumps(
            StoredProposal(number=0, parameters=parameters, distributions=found).to_json()
        )
        logged = StoredProposal.from_json(json.loads(text)).as_logged()
        assert logged.distributions == trial.distributions
        params = {name: logged.params[name] for name in found}
        # Optuna checks that each value lies in its distribution.
        optuna.create_trial(params=params, distributions=found, value=0)
        for name in params.keys() - {"uneven", "units", "size"}:  # These are rounded afterwards.
            assert params[name] == pytest.approx(trial.params[name])
        assert logged.params["opt.a"] == 2


def test_what_the_space_does_not_describe_has_no_distribution():
    space = {"own": spec("layer_choice", "a"), "layer": SPACE["layer"], "n": SPACE["n"]}
    parameters = {"own": "a", "unlisted": 3, "layer": {"_name": "gone", "kernel": 3}, "n": 2}
    assert list(SearchSpace(space).distributions_of(parameters)) == ["layer", "n"]


def test_an_option_comes_back_as_the_user_wrote_it_and_as_a_copy():
    nested = {"_name": "conv", "sizes": [3]}
    space = {
        "a": spec("choice", 1, True),
        "b": spec("choice", np.int64(4)),
        "c": spec("choice", nested),
    }
    parameters = draw_parameters(space, lambda name, distribution: distribution.choices[-1])
    assert parameters["a"] is True and type(parameters["b"]) is np.int64
    assert parameters["c"] == nested and parameters["c"]["sizes"] is not nested["sizes"]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (spec("unifrom", 0, 1), "a _type among choice, .*'unifrom'"),
        (3, "needs a _value"),
        (spec("choice"), "at least one option"),
        ({"_type": "choice", "_value": "abc"}, "but is 'abc'"),
        (spec("randint", 3, 3), "without upper itself"),
        (spec("loguniform", 0, 1), r"above 0, but is \[0, 1\]"),
        (spec("quniform", 0, 1), r"\[low, high, q\]"),
        (spec("qnormal", 0, 1, 0), "q above 0"),
    ],
)
def test_a_mistake_in_the_space_is_named(bad, message):
    with pytest.raises(ValueError, match=f"'lr'.*{message}"):
        SearchSpace({"lr": bad}).check()
