"""The four baselines of the published article, and its formula recalibrated, fitted in ms."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.expression import Expression
from nas_surrogate.latency.built_in import as_profile

Columns = Mapping[str, Floats]

PUBLISHED = "Published, recalibrated"

_PUBLISHED_INPUTS = {"nn_total_params", "nn_total_layers", "height", "width", "channels"}
# Nominal GFLOPS and GB/s.
_NOMINAL = {"cpu": (350, 50), "gpu": (5000, 400), "npu": (1000, 100)}


def linear(train: list[Floats], ms: Floats, test: list[Floats]) -> Floats:
    """The test rows' ms by the least-squares line through some columns."""
    scales = [np.abs(column).max() or 1.0 for column in train]

    def design(columns: list[Floats]) -> Floats:
        scaled = [column / scale for column, scale in zip(columns, scales, strict=True)]
        return np.column_stack([np.ones(len(columns[0])), *scaled])

    return design(test) @ np.linalg.lstsq(design(train), ms, rcond=None)[0]


@functools.cache
def _formula(backend: str) -> Expression:
    return as_profile(f"latency-{backend}")._model.terms[0]


def _published(backend: str, table: Columns) -> Floats:
    """log(1 + ms) by the published formula. Below its domain, at the domain's edge."""
    rows = {
        **table,
        "nn_total_params": np.maximum(table["nn_total_params"], 1.01e6),
        "nn_flops": np.maximum(table["nn_flops"], 1.01e6),
    }
    return np.log1p(_formula(backend).evaluate(rows))


def _fit_quality(x: Floats, y: Floats) -> float:
    return -float(np.mean((linear([x], y, [x]) - y) ** 2)) if np.isfinite(x).all() else -np.inf


def predict_baselines(
    train: Columns, ms: Floats, test: Columns, backend: str | None = None
) -> dict[str, Floats]:
    """Each baseline's ms for the test rows. FLOPs are the article's, and MACs are true ones."""
    three = ("nn_flops", "true_macs", "fp32")
    rates = {p: np.mean((train["nn_flops"] / ms)[train["fp32"] == p]) for p in set(train["fp32"])}
    usual = np.mean(list(rates.values()))
    peak, bandwidth = _NOMINAL[backend or "cpu"]
    intensity = test["nn_flops"] / test["true_macs"]
    predicted = {
        "Linear in FLOPs": linear([train["nn_flops"]], ms, [test["nn_flops"]]),
        "Linear in FLOPs, MACs, precision": linear(
            [train[name] for name in three], ms, [test[name] for name in three]
        ),
        "PALEO": test["nn_flops"] / np.array([rates.get(p, usual) for p in test["fp32"]]),
        "Roofline": test["nn_flops"] / np.minimum(peak, intensity * bandwidth) / 1e6,
    }
    if _PUBLISHED_INPUTS.issubset(train.keys() & test.keys()):
        # By default whichever fits best, as small models are outside the CPU one's domain.
        best = backend or max(
            _NOMINAL, key=lambda unit: _fit_quality(_published(unit, train), np.log1p(ms))
        )
        if np.isfinite(known := _published(best, train)).all():
            predicted[PUBLISHED] = np.expm1(linear([known], np.log1p(ms), [_published(best, test)]))
    return predicted
