import pytest
from torch import nn


class Function(nn.Module):
    """A module whose forward is ``function(self, ...)``."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


@pytest.fixture
def module():
    return Function


@pytest.fixture
def cnn():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 4, 3, groups=4),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(16, 2),
    )


class Branch(nn.Module):
    """Reads a value before calling ``inner``, which forces a run on real tensors."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, *args, **kwargs):
        assert x.isfinite().all()
        return self.inner(x, *args, **kwargs)


@pytest.fixture(params=["shapes", "values"])
def run_on(request):
    """Wraps a model so that it is counted one way, then the other."""
    return Branch if request.param == "values" else lambda model: model
