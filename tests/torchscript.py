"""TorchScript, for the tests that need it: torch 2.16 can no longer script or trace a model."""

import pytest
import torch


def jit():
    """``torch.jit``, or a skip of the test."""
    if not hasattr(torch.jit, "script"):
        pytest.skip(f"torch {torch.__version__} has no torch.jit.script")
    return torch.jit
