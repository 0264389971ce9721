"""Limits, the gate and early stopping for NNI."""
