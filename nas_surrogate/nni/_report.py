"""The trial's side: a metric that also says what is being trained."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import nni

from nas_surrogate.features import Features, extract_features
from nas_surrogate.features.record import feature_columns
from nas_surrogate.logs.nni_metrics import DEFAULT, MetricMetadata, plain, value_of

if TYPE_CHECKING:
    from torch import nn

_counted: WeakKeyDictionary[nn.Module, tuple[str, dict[str, float]]] = WeakKeyDictionary()


def report(
    value: Any,
    model: nn.Module | Features | None = None,
    input_shape: Sequence[int] | None = None,
    *,
    final: bool = False,
    parameters: Mapping[str, Any] | None = None,
) -> None:
    """Use in place of ``nni.report_intermediate_result``, so that the assessor knows the trial.

    An assessor sees nothing but metrics, so the trial's parameters and its model's features travel
    in the metric, beside its ``default``. NNI's own tuners and assessors read it as usual.

    Args:
        value: A number, or a dict with one under ``"default"``.
        model: The model or its features. A model is counted once. If that fails, there is a
            warning and the trial goes on.
        input_shape: The shape of one sample, without the batch dimension.
        final: Report the final result instead.
        parameters: By default, those that the trial got from NNI.
    """
    metric = dict(value) if isinstance(value, Mapping) else {DEFAULT: value}
    if (number := value_of(metric)) is not None:
        metric[DEFAULT] = number  # NNI would pickle a tensor, and its tuners refuse one.
    if parameters is None:
        current = nni.get_current_parameter()
        parameters = getattr(current, "sample", current)  # In an architecture search, a model.
    known = plain(parameters) if isinstance(parameters, Mapping) else {}
    metric |= MetricMetadata(known, _columns(model, input_shape)).packed()
    if final:
        nni.report_final_result(metric)
    else:
        nni.report_intermediate_result(metric)


def _columns(
    model: nn.Module | Features | None, input_shape: Sequence[int] | None
) -> dict[str, float]:
    if model is None:
        return {}
    if isinstance(model, Features):
        return feature_columns(model)
    try:
        if model not in _counted or _counted[model][0] != repr(input_shape):
            _counted[model] = (repr(input_shape), {})  # A model that fails is not tried again.
            _counted[model][1].update(feature_columns(extract_features(model, input_shape)))
        return _counted[model][1]
    except Exception as error:
        warnings.warn(f"report goes on without the model's features: {error}", stacklevel=3)
        return {}
