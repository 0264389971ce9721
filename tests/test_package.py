import subprocess
import sys

import pytest

import nas_surrogate as ns


def test_a_name_from_the_optuna_adapter_is_pointed_to():
    with pytest.raises(AttributeError, match=r"gate is in nas_surrogate\.optuna"):
        ns.gate  # noqa: B018


def test_every_public_name_resolves():
    assert all(callable(getattr(ns, name)) for name in ns.__all__)


def test_a_search_without_models_imports_no_heavy_package():
    program = (
        "import sys, nas_surrogate as ns; from nas_surrogate.optuna import SurrogatePruner;"
        "SurrogatePruner(); ns.SizeConstraint(max_params=1);"
        "print(sorted({'torch', 'sympy', 'pandas', 'sklearn', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
