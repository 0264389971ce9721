"""Predicted latency, in the form that NNI's hardware-aware tools take."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from nni.mutable import MutableAnnotation
from nni.nas.profiler import Profiler
from nni.nas.space import BaseModelSpace, ExecutableModelSpace, SimplifiedModelSpace

from nas_surrogate.features import extract_features
from nas_surrogate.features.randomness import restore_global_generators
from nas_surrogate.latency.built_in import Device, as_profile
from nas_surrogate.latency.profile import Precision
from nas_surrogate.nni._config import read_shape


class LatencyProfiler(Profiler):
    """Predicts a sample's latency in ms, for ``RangeProfilerFilter`` and the like.

    It builds the sampled model, so it works for any space. It only predicts, and warns once if a
    model is out of the profile's range: :func:`constraint_filter` also measures when in doubt.

    Args:
        model_space: The space. A one-shot strategy may change it afterwards.
        input_shape: The shape of one sample, without the batch dimension.
        device: A profile from ``calibrate_device``, its file, or a built-in name.
        precision: For the built-in profiles, which cover both. By default FP32.
    """

    def __init__(
        self,
        model_space: BaseModelSpace,
        input_shape: Sequence[int],
        device: Device,
        *,
        precision: Precision | None = None,
    ) -> None:
        if not isinstance(model_space, BaseModelSpace):
            raise TypeError(f"model_space must be an NNI ModelSpace, but got {model_space!r:.80}.")
        super().__init__(model_space)
        self._input_shape = read_shape(input_shape)
        self._device = as_profile(device)
        self._precision = precision
        is_ready = isinstance(model_space, ExecutableModelSpace)
        self._space = model_space if is_ready else SimplifiedModelSpace.from_model(model_space)
        self._original = model_space
        self._mutables = {
            label: mutable
            for label, mutable in self._space.simplify().items()
            if not isinstance(mutable, MutableAnnotation)
        }
        self._known: dict[str, float] = {}
        self._has_warned = False

    def profile(self, sample: Mapping[str, Any] | ExecutableModelSpace) -> float:
        """The ms of a sample, or of the model that a ``Filter`` passes. NaN where undefined."""
        choices = dict(sample.sample if isinstance(sample, ExecutableModelSpace) else sample)
        if absent := self._mutables.keys() - choices.keys():
            # The original knows which it can do without, such as the blocks past a Repeat's depth.
            self._original.validate(choices)
            choices |= {label: self._mutables[label].default() for label in absent}
        key = repr([choices[label] for label in self._mutables])
        if key not in self._known:
            # Initialising the weights would otherwise change the draws of a running training.
            with restore_global_generators():
                model = self._space.freeze(choices).executable_model()
            features = extract_features(model, self._input_shape)
            estimate = self._device._estimate(features, self._precision)
            if estimate.doubt and not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"{self._device.card.name!r} cannot be trusted on some models of this space, "
                    f"as {estimate.doubt}. Calibrate on them, or use constraint_filter.",
                    stacklevel=2,
                )
            self._known[key] = estimate.ms
        return self._known[key]
