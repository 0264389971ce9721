"""The public surface is a promise. To add to it, run this file and commit the result."""

import argparse
import importlib
import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

from nas_surrogate import catalog
from nas_surrogate.cli.main import COMMANDS

SNAPSHOT = Path(__file__).with_name("public-api.txt")
MODULES = ["nas_surrogate", "nas_surrogate.optuna", "nas_surrogate.nni"]
FUNCTIONS = ["nas_surrogate.tables:read_table"]
RETURNED = [
    "nas_surrogate.dataset.description:DatasetDescription",
    "nas_surrogate.surrogates.base:Card",
    "nas_surrogate.latency.timing:Measurement",
    "nas_surrogate.optuna._gate:Decision",
    "nas_surrogate.refitting.run:Refit",
    "nas_surrogate.refitting.update:Update",
]
# What only our own modules use.
INTERNAL = {
    "accepts_unknown",
    "corrected",
    "uncorrected",
    "observations",
    "actual",
    "before",
    "after",
}


def signature(function):
    whole = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for one in whole.parameters.values()]
    return re.sub(r"\(self(, )?", "(", str(inspect.Signature(bare)))


def members(name, cls):
    for owner in cls.__mro__:
        if owner.__module__.startswith("nas_surrogate"):
            for member in {*vars(owner), *vars(owner).get("__annotations__", ())}:
                value = getattr(cls, member, None)
                if not member.startswith("_") and member not in INTERNAL:
                    yield f"{name}.{member}{signature(value) if inspect.isroutine(value) else ''}"


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}{signature(value)}"
            if inspect.isclass(value):
                yield from members(f"{module.__name__}.{name}", value)
    yield from (name.replace(":", ".") + signature(resolve_name(name)) for name in FUNCTIONS)
    for cls in [*map(resolve_name, RETURNED), *catalog.KINDS.values()]:
        yield from members(cls.__name__, cls)
    yield from (f"load({name!r})" for name in catalog.BUILT_IN)
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        COMMANDS[command](parser)
        for action in parser._actions:
            names = ", ".join(action.option_strings) or action.dest.upper()
            yield f"nas-surrogate {command} {names} (default {action.default!r})"


def test_the_public_surface_is_as_promised():
    assert sorted(set(surface())) == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(set(surface()))))
