"""Counts that describe a PyTorch model. Torch is imported only when a model is counted."""

from nas_surrogate.features.extract import extract_features
from nas_surrogate.features.record import Features

__all__ = ["Features", "extract_features"]
