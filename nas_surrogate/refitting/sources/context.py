"""A source's numbers under the names that the shipped surrogates read."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats
from nas_surrogate.dataset.columns import SETTINGS, is_adaptive
from nas_surrogate.logs.columns import names_table, words_in_order
from nas_surrogate.names import role_of
from nas_surrogate.refitting.sources.column_kinds import SHAPE_NAMES
from nas_surrogate.refitting.sources.inputs import as_numbers
from nas_surrogate.refitting.sources.sheet import Sheet
from nas_surrogate.tables import find_column

_COUNTS = {"true_macs": "macs|madds", "nn_flops": "flops", "nn_total_params": "params?|parameters"}
_SCALES = {"k": 1e3, "m": 1e6, "million": 1e6, "millions": 1e6, "g": 1e9, "b": 1e9}
_FILLERS = {"n", "num", "total", "count", "infer", "model", "computed", "nn", "true", "in", "of"}
_SIDE = re.compile(r"(\w+_)?((img|image|input)_(size|res|resolution)|resolution|imgsz)")
_PRECISIONS = {"fp32": 1.0, "float32": 1.0, "int8": 0.0, "uint8": 0.0}


def context_of(sheet: Sheet) -> dict[str, Floats]:
    """Every numeric column, and under LEMUR's names all that can be recognised."""
    columns = {str(name): as_numbers(cells) for name, cells in sheet.table.items()}
    own = {name: numbers for name, numbers in columns.items() if numbers is not None}
    known = {str(name): cells.to_numpy(float) for name, cells in sheet.features.items()}
    counts = _counts(own)
    # Our own features are raw counts. A table's "params" may be millions, and _counts knows.
    known = {**counts, **{n: x for n, x in known.items() if not (n in counts and _is_scaled(x))}}
    if "true_macs" in known:
        known.setdefault("nn_flops", 2 * known["true_macs"])
    elif "nn_flops" in known and "nn_flops" not in own:
        known["true_macs"] = known["nn_flops"] / 2
    # Of several columns for one role, the one with its very name counts, or else the first setting.
    for name in sorted(
        columns, key=lambda name: (role_of(name) != name, name not in sheet.settings)
    ):
        role = role_of(name)
        if role == "optimizer" and name not in own and "adaptive" not in own:
            codes, words = pd.factorize(sheet.table[name], use_na_sentinel=False)
            known.setdefault("adaptive", is_adaptive(words)[codes])
        elif role in SETTINGS and name in own and name not in sheet.features:
            known.setdefault(str(role), own[name])
    if "height" not in known:
        known |= _shape(own)
    if "fp32" not in own and (column := find_column(sheet.table, "precision", "dtype")):
        codes, words = pd.factorize(sheet.table[column], use_na_sentinel=False)
        fp32 = np.array([_PRECISIONS.get(str(word).lower(), np.nan) for word in words])[codes]
        known |= {} if np.isnan(fp32).all() else {"fp32": fp32}
    # A parameter called "width" or "depth" is not what LEMUR means by it.
    return {**{n: x for n, x in own.items() if n not in (*SHAPE_NAMES, "depth")}, **known}


def _counts(columns: Mapping[str, Floats]) -> dict[str, Floats]:
    """Columns such as ``GMACs`` or ``params (M)`` as raw counts."""
    counts: dict[str, Floats] = {}
    for name, numbers in columns.items():
        text = "_".join(word for word in words_in_order(name.lower()) if word not in _FILLERS)
        for count, spellings in _COUNTS.items():
            match = re.fullmatch(rf"([kmg])?_?(?:{spellings})(?:_({'|'.join(_SCALES)}))?", text)
            if match is None:
                continue
            if unit := match[1] or match[2]:
                counts.setdefault(count, numbers * _SCALES[unit])
            elif not _is_scaled(numbers):
                counts.setdefault(count, numbers)
            elif count == "nn_total_params":
                # Parameters come in millions, but work in millions as often as in billions.
                counts.setdefault(count, numbers * 1e6)
    return counts


def _is_scaled(numbers: Floats) -> bool:
    return bool((numbers % 1 > 0).any() and np.nanmedian(numbers) < 1e4)


def _shape(columns: Mapping[str, Floats]) -> dict[str, Floats]:
    table = names_table(list(columns))
    height, width = (find_column(table, n, f"input_{n}", f"image_{n}") for n in SHAPE_NAMES[1:])
    if height is None or width is None:
        sides = (name for name in columns if _SIDE.fullmatch("_".join(words_in_order(name))))
        height = width = next(sides, None)
    if height is None or width is None:
        return {}
    shape = {"height": columns[height], "width": columns[width]}
    if channels := find_column(table, "input_channels", "in_channels", "in_chans"):
        shape["channels"] = columns[channels]
    return shape
