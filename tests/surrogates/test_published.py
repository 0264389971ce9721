from math import exp, log, sqrt

import numpy as np
import pytest

from nas_surrogate import load

# The published forms in the article's symbols, written out apart from the packaged text.
REFERENCE = {
    "universal": lambda e, L, B, **_: (
        log(e) / 2.4675765 + 2.9465007e-6 * L**2 - 0.13939767 / (L / B + 0.13320917)
    ),
    "cifar-10": lambda B, F, D, L, P, **_: (
        (
            ((0.99377555 ** sqrt(log(B) / sqrt(B))) ** log(F + (D * L) ** 2) + P**-0.30543303) ** 2
            - 1.714362
        )
        ** 2
    ),
    "cifar-10-simple": lambda B, P, **_: B**-0.021896394 - P**-0.11204729,
    "cifar-10-compute": lambda F, L, D, **_: (
        abs(log(log(abs(log(sqrt(0.027699217 + 0.0030574626 * F * (L - 5.6637073)) / D)))))
        ** 0.95187855
    ),
    "celeba-gender": lambda r, B, **_: 0.83059597 ** ((r + 1.7515001e-6 * B / r) ** 0.21942966),
    "cifar-100": lambda L, D, **_: log(sqrt(log(sqrt(L / abs(D - 1.5680488) + D**2)))),
    "imagenette": lambda A, B, L, **_: abs(
        -1.0215588 * (A + 0.32842085) + exp(-(B + 1686.4994) / (662.5131 * L))
    ),
    "mnist": lambda r, **_: 0.9930838 ** (r**-0.36962447 + r),
    "places365": lambda D, R, L, **_: sqrt(
        ((-0.9471324) ** ((D + R) ** 2) + log(L)) * sqrt(R + 0.76419914) / 69.703835
    ),
    "svhn": lambda r, k, **_: (
        (r**0.07261351)
        ** ((r * exp(r ** (0.3879683**k)) / 0.020524554) ** (r**0.4650743 - 0.055313785))
    ),
}
# Each symbol's column, and its value for ResNet-18 and for ViT-B/16.
INPUTS = {
    "P": ("nn_total_params", [11689512, 86567656]),
    "F": ("nn_flops", [3633114112, 345993216]),
    "L": ("nn_total_layers", [68, 152]),
    "D": ("nn_max_depth", [4, 5]),
    "A": ("nn_has_attention", [0, 1]),
    "R": ("nn_has_residual", [1, 0]),
    "k": ("nn_dropout_count", [0, 37]),
    "B": ("batch", [64, 8]),
    "r": ("lr", [0.01, 0.2]),
    "e": ("epoch", [5, 50]),
}
TABLE = dict(INPUTS.values())


@pytest.mark.parametrize("name", REFERENCE)
def test_matches_the_published_form(name):
    rows = [{symbol: values[i] for symbol, (_, values) in INPUTS.items()} for i in (0, 1)]
    expected = [REFERENCE[name](**row) for row in rows]
    assert load(name).predict(TABLE) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("name", REFERENCE)
def test_card_says_how_far_to_trust_it(name):
    formula = load(name)
    card = formula.card
    assert set(card.ranges) == set(formula.inputs)
    assert formula.in_range(TABLE).all()
    assert 0 < card.scores["r2_measured"] <= card.scores["r2_published"] < 0.5
    assert card.epoch == (None if name == "universal" else 50)
    assert "nn-stat" in card.provenance["source"]
    reads_architecture = any(column.startswith("nn_") for column in formula.inputs)
    assert any("depthwise" in limit for limit in card.limits) == reads_architecture


def test_universal_is_not_to_be_extrapolated_in_time():
    table = {"nn_total_layers": 68, "batch": 64, "epoch": [0, 1, 50, 51]}
    assert load("universal").in_range(table).tolist() == [False, True, True, False]
    assert np.isnan(load("universal").predict(table)).tolist() == [True, False, False, False]
