"""Each private name of torch is there today, and we manage without any one of them."""

import operator
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

from nas_surrogate.features import _compat, extract_features, isolation, operators
from tests.torchscript import jit

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

PRIVATE = [
    "utils._python_dispatch.TorchDispatchMode",
    "utils._python_dispatch._push_mode",
    "utils._python_dispatch._pop_mode",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "_C._dynamo.eval_frame._FrameAction.SKIP",
    "_C._AutoDispatchBelowAutograd",
    "_op_dk",
    "_schema",
    "_modules",
    "_parameters",
    "_forward_hooks",
    "_forward_pre_hooks",
    "nn.modules.batchnorm._NormBase",
    "_c._type",
]


@pytest.fixture
def without(monkeypatch):
    """Hides one name from us, though not from torch, which needs it. Returns those asked for."""
    caches = (_compat._mode_class, _compat.signature, operators.describe)

    def forget():
        for cached in (*caches, isolation._seeded_overload):
            cached.cache_clear()

    def hide(gone):
        asked = set()

        def getter(path):
            asked.add(path)
            return operator.attrgetter("gone" if path == gone else path)

        monkeypatch.setattr(_compat, "attrgetter", getter)
        monkeypatch.setattr(_compat, "_missing", set())
        forget()
        return asked

    yield hide
    forget()


def counts(cnn):
    scripted = nn.Sequential(jit().script(nn.Linear(4, 2)), nn.ReLU(inplace=True))
    other = extract_features(scripted, (4,))
    return extract_features(cnn, (3, 8, 8)), other.calls, other.linear_count


def test_this_torch_has_every_name(cnn, without):
    asked = without(None)
    counts(cnn)
    assert (asked, _compat._missing) == (set(PRIVATE), set())


@pytest.mark.parametrize("name", PRIVATE)
def test_a_missing_name_costs_one_warning(cnn, run_on, without, name):
    expected = counts(run_on(cnn))
    without(name)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert counts(run_on(cnn)) == counts(run_on(cnn)) == expected
    [message] = [str(one.message) for one in caught if one.category is RuntimeWarning]
    assert f"no longer has {name}," in message


def test_the_names_that_torch_compile_leaves():
    model = nn.ReLU()
    model.compile()
    assert _compat.COMPILED_CALL in vars(model)
    assert getattr(torch.compile(counts), _compat.UNCOMPILED_FUNCTION) is counts


def test_a_name_that_really_is_gone_breaks_neither_the_import_nor_the_count():
    code = (
        "import torch; del torch._C._dynamo.eval_frame.set_code_exec_strategy;"
        "import nas_surrogate.features.counting, sys; print('imported', file=sys.stderr);"
        "print(nas_surrogate.extract_features(torch.nn.Linear(3, 2), (3,)).macs)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "6\n"
    assert done.stderr.startswith("imported") and "no longer has" in done.stderr
