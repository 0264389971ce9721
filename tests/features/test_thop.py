import copy
import dataclasses
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nas_surrogate.features import extract_features
from tests.torchscript import jit

pytestmark = pytest.mark.filterwarnings("ignore:::thop", "ignore:.*torch.jit.*")


def test_macs_are_thops_and_the_rest_is_ours(cnn):
    import thop

    expected, _ = thop.profile(copy.deepcopy(cnn), (torch.ones(1, 3, 8, 8),), verbose=False)
    ours = extract_features(cnn, (3, 8, 8))
    theirs = extract_features(nn.DataParallel(cnn), args=(torch.ones(4, 3, 8, 8),), counter="thop")
    assert theirs == dataclasses.replace(ours, macs=expected, counter="thop")
    assert theirs.macs != ours.macs
    assert theirs.columns() == ours.columns()


def test_thop_takes_keywords_and_lazy_layers_but_misses_functional_code(module):
    model = module(lambda self, x, *, w: F.linear(self.a(x), w), a=nn.LazyLinear(2))
    kwargs = {"w": torch.ones(3, 2)}
    assert extract_features(model, (4,), kwargs=kwargs).macs == 8 + 6
    assert extract_features(model, (4,), kwargs=kwargs, counter="thop").macs == 8


def test_thop_refuses_torchscript(cnn):
    with pytest.raises(ValueError, match="TorchScript"):
        extract_features(jit().script(cnn), (3, 8, 8), counter="thop")


def test_a_missing_thop_names_the_extra(cnn, monkeypatch):
    monkeypatch.setitem(sys.modules, "thop", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[thop\]"):
        extract_features(cnn, (3, 8, 8), counter="thop")
