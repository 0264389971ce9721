"""The private names of torch whose loss no count would show."""

import torch
from torch import nn

from nas_surrogate.features import _compat


def test_the_names_that_torch_compile_leaves():
    def double(x):
        return 2 * x

    model = nn.ReLU()
    model.compile()
    assert _compat.COMPILED_CALL in vars(model)
    assert getattr(torch.compile(double), _compat.UNCOMPILED_FUNCTION) is double


def test_batch_and_instance_norms_share_a_base():
    norms = [cls for name, cls in vars(nn).items() if "BatchNorm" in name or "InstanceNorm" in name]
    assert len(norms) > 6 and all(issubclass(cls, _compat.NORM_BASE) for cls in norms)
