"""The columns that a formula may read, and those that shipped surrogates do, as numbers."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nas_surrogate._internal.columns import Floats
from nas_surrogate.dataset.columns import FEATURES, INPUTS, SETTINGS, is_adaptive
from nas_surrogate.logs.columns import Diagnostics, find_feature_columns
from nas_surrogate.logs.curve_table import MAX_LEVELS
from nas_surrogate.logs.rows import LogRows
from nas_surrogate.names import (
    SHAPE_NAMES,
    count_of,
    find_name,
    name_for,
    named_column,
    words_in_order,
)
from nas_surrogate.refitting.observations import EPOCH
from nas_surrogate.surrogates.base import middle_of
from nas_surrogate.tables.cells import is_number
from nas_surrogate.tables.columns import as_numbers, number_rows, stray_word

# The share of rows that one column's gaps may cost, and that all columns' together may.
_MAX_DROPPED, _MAX_DROPPED_IN_ALL = 0.1, 0.2
_SIDE = re.compile(r"(\w+_)?((img|image|input)_(size|res|resolution)|resolution|imgsz)")
_PRECISIONS = {"fp32": 1.0, "float32": 1.0, "int8": 0.0, "uint8": 0.0}


def choose_inputs(
    data: LogRows, given: Sequence[str] | None, groups: list[str], family: str | None
) -> tuple[list[str], bool]:
    """The columns to read besides the epoch, and whether that is read."""
    curve = [data.epoch_column or EPOCH] if np.isfinite(data.epoch).any() else []
    names = _defaults(data, groups, family, curve) if given is None else _given(data, given, curve)
    texts = [n for n in names if n not in curve and not is_usable(data.columns[n], bool(given))]
    for name in texts:
        word = stray_word(cells := data.columns[name].dropna()) or str(cells.iloc[0])[:40]
        problem = f"has {word!r} among {cells.nunique():,} different texts"
        if given:
            raise ValueError(f"The feature {name!r} {problem}. Correct it, or leave it out.")
        if is_number(str(cells.iloc[-1])):
            data.diagnostics.warnings.append(f"The column {name} is left out, since it {problem}.")
    data.diagnostics.left_out("as text with too many different values", texts)
    return [n for n in names if n not in (*curve, *texts)], any(n in names for n in curve)


def _defaults(data: LogRows, groups: list[str], family: str | None, curve: list[str]) -> list[str]:
    """The settings, and the epoch's name, which ``curve`` holds if epochs are known."""
    table, model, left_out = data.columns, data.model_column, data.diagnostics.left_out
    # Without features, a choice among a few models is all that tells them apart.
    is_choice = model and not model_features(data) and as_numbers(table[model]) is None
    names = [*data.settings, *([str(model)] if is_choice else [])]
    names = [name for name in dict.fromkeys(names) if name not in (*groups, family)]
    if groups:
        texts = [name for name in names if as_numbers(table[name]) is None]
        n_levels = table[texts].groupby(number_rows(table[groups])).nunique().max()
        aliases = [name for name in texts if n_levels[name] <= 1 < table[name].nunique()]
        left_out(f"for following from {' and '.join(groups)}", aliases)
        names = [name for name in names if name not in aliases]
    left_out("for having the name of the reports' ordinal", [n for n in curve if n in names])
    return names + curve


def _given(data: LogRows, given: Sequence[str], curve: list[str]) -> list[str]:
    """The columns that the user means. Without the epoch among them, only final rows stay."""
    known = [*data.columns, data.column, *curve]
    given = [curve[0] if curve and n == EPOCH and n not in known else n for n in given]
    names = list(dict.fromkeys(named_column(known, "features", name) for name in given))
    if data.column in names and data.column not in data.columns:
        raise ValueError(f"{data.column!r} is the target. Leave it out of features.")
    if curve and curve[0] not in names and not data.is_final.all():
        data.drop(~data.is_final, "for not being final")
        data.diagnostics.notes.append(
            f"Only final values are used, since {curve[0]} is not among the features. Add it to "
            "learn from whole curves and from pruned trials."
        )
    return names


def model_features(data: LogRows) -> list[str]:
    """Those that tell models apart."""
    features = data.features
    return [str(n) for n in features if n not in SHAPE_NAMES and features[n].nunique() > 1]


def is_usable(cells: pd.Series[Any], is_given: bool = False) -> bool:
    """Whether a column holds numbers, flags or a category with few levels."""
    if as_numbers(cells) is not None:
        return True
    levels = [str(level) for level in cells.dropna().unique()]
    if stray_word(cells) or all(map(is_number, levels)):
        return len(levels) <= MAX_LEVELS
    return len(levels) <= (10 * MAX_LEVELS if is_given else min(MAX_LEVELS, len(cells) // 2 or 1))


def drop_incomplete_rows(data: LogRows, names: Sequence[str], units: list[str]) -> None:
    """Drop the rows that lack a model's feature among ``names``, if few do.

    Every model has such a count, so a gap is a fault. A gap in a parameter is a conditional one.
    A dataset, device or source among ``units`` is not lost for lacking a column altogether.
    """
    table, features = data.columns, find_feature_columns(data.columns).values()
    gaps, parts = {}, number_rows(table[units])
    for name in (name for name in names if name in features or count_of(name)):
        numbers = as_numbers(table[name])
        is_missing = table[name].isna().to_numpy() if numbers is None else np.isnan(numbers)
        gaps[name] = is_missing & (np.bincount(parts, ~is_missing) > 0)[parts]
    is_kept = np.ones(len(table), bool)
    for name in sorted(gaps, key=lambda name: gaps[name].sum()):
        is_few = gaps[name].sum() <= max(1, _MAX_DROPPED * len(table))
        if is_few and (gaps[name] | ~is_kept).mean() <= _MAX_DROPPED_IN_ALL:
            data.drop(gaps[name][is_kept], f"for having no {name}")
            is_kept &= ~gaps[name]


def encode(data: LogRows, names: Sequence[str]) -> tuple[dict[str, Floats], dict[str, float]]:
    """Each column that varies, or an indicator for each of its levels, and what fills its gaps."""
    inputs: dict[str, Floats] = {}
    fills, constant = {}, []
    for name in names:
        numbers = as_numbers(data.columns[name])
        if numbers is None:
            inputs |= (indicators := _indicators(data.columns[name]))
            constant += [] if indicators else [name]
        elif not len(known := numbers[~np.isnan(numbers)]) or not np.ptp(known):
            constant.append(name)
        elif n_missing := len(numbers) - len(known):
            fills[name] = float(middle_of(known.min(), known.max()))
            inputs[name] = np.nan_to_num(numbers, nan=fills[name])
            data.diagnostics.notes.append(
                f"{name} is missing in {n_missing:,} of {len(numbers):,} rows, so it is taken as "
                f"conditional, and as {fills[name]:.4g}, the middle of its range, in those."
            )
        else:
            inputs[name] = numbers
    data.diagnostics.left_out("for being constant", constant)
    return inputs, fills


def without_duplicates(inputs: dict[str, Floats], diagnostics: Diagnostics) -> dict[str, Floats]:
    """A second copy, such as the width of square images, would only crowd out other inputs."""
    kept: dict[str, Floats] = {}
    copies = []
    for name, column in inputs.items():
        alike = (n for n, other in kept.items() if np.array_equal(other[:100], column[:100]))
        if original := next((n for n in alike if np.array_equal(kept[n], column)), None):
            copies.append(f"{name} (as {original})")
        else:
            kept[name] = column
    diagnostics.left_out("for being the same as another column", copies)
    return kept


def _indicators(cells: pd.Series[Any]) -> dict[str, Floats]:
    codes, levels = pd.factorize(cells)
    order = sorted(range(len(levels)), key=lambda code: str(levels[code]))
    # A saved table has an empty cell for None, so both are the lack of every other level.
    order = [code for code in order if str(levels[code]) != "None"]
    # Of two levels, either says all.
    if len(order) <= 2 and np.isin(codes, order).all():
        order = order[:-1]
    return {f"{cells.name}={levels[code]}": (codes == code).astype(float) for code in order}


# Under the names that shipped surrogates read


def context_of(data: LogRows) -> tuple[dict[str, Floats], dict[str, str]]:
    """Every numeric column, and under LEMUR's names all that can be recognised.

    Returns:
        The columns, and the user's name for each of LEMUR's that stands for one unchanged.
    """
    columns = {str(name): as_numbers(cells) for name, cells in data.columns.items()}
    own = {name: numbers for name, numbers in columns.items() if numbers is not None}
    known = {str(name): cells.to_numpy(float) for name, cells in data.features.items()}
    counts = _counts(own)
    # Our own features are raw counts. A table's "params" may be millions, and _counts knows.
    known = {**counts, **{n: x for n, x in known.items() if not (n in counts and _is_scaled(x))}}
    if "true_macs" in known:
        known.setdefault("nn_flops", 2 * known["true_macs"])
    elif "nn_flops" in known and "nn_flops" not in own:
        known["true_macs"] = known["nn_flops"] / 2
    aliases = {}
    for role in (*SETTINGS, "optimizer", "epochs"):
        usable = [n for n in columns if (n in own) != (role == "optimizer") and n not in known]
        if name := name_for(role, usable, data.settings):
            aliases[EPOCH if role == "epochs" else role] = name
    known |= {role: own[aliases[role]] for role in SETTINGS if role in aliases}
    if "optimizer" in aliases and "adaptive" not in own:
        codes, words = pd.factorize(data.columns[aliases["optimizer"]], use_na_sentinel=False)
        known["adaptive"] = is_adaptive(words)[codes]
    if "height" not in known:
        known |= _shape(own)
    if "fp32" not in own and (column := find_name(data.columns, "precision", "dtype")):
        codes, words = pd.factorize(data.columns[column], use_na_sentinel=False)
        fp32 = np.array([_PRECISIONS.get(str(word).lower(), np.nan) for word in words])[codes]
        known |= {} if np.isnan(fp32).all() else {"fp32": fp32}
    for feature in filter(known.__contains__, FEATURES):
        same = (n for n in data.settings if np.array_equal(own.get(n, ()), known[feature], True))
        aliases[feature] = next(same, feature)
    if np.isfinite(data.epoch).all():  # Otherwise a run's planned length stands in for it.
        known[EPOCH] = data.epoch
        aliases[EPOCH] = data.epoch_column or EPOCH
        if not np.array_equal(own.get(aliases[EPOCH], ()), data.epoch) or not np.ptp(data.epoch):
            del aliases[EPOCH]
    # A parameter called "width" or "depth" is not what LEMUR means by it.
    context = {**{n: x for n, x in own.items() if n not in (*SHAPE_NAMES, "depth")}, **known}
    return context, {role: name for role, name in aliases.items() if name not in (*INPUTS, role)}


def _counts(columns: Mapping[str, Floats]) -> dict[str, Floats]:
    """Columns such as ``GMACs`` or ``params (M)`` as raw counts."""
    counts: dict[str, Floats] = {}
    for name, numbers in columns.items():
        if (found := count_of(name)) is None:
            continue
        count, unit = found
        if unit or not _is_scaled(numbers):
            counts.setdefault(count, numbers * (unit or 1))
        elif count == "nn_total_params":
            # Parameters come in millions, but work in millions as often as in billions.
            counts.setdefault(count, numbers * 1e6)
    return counts


def _is_scaled(numbers: Floats) -> bool:
    return bool((numbers % 1 > 0).any() and np.nanmedian(numbers) < 1e4)


def _shape(columns: Mapping[str, Floats]) -> dict[str, Floats]:
    height, width = (find_name(columns, n, f"input_{n}", f"image_{n}") for n in SHAPE_NAMES[1:])
    if height is None or width is None:
        sides = (name for name in columns if _SIDE.fullmatch("_".join(words_in_order(name))))
        height = width = next(sides, None)
    if height is None or width is None:
        return {}
    shape = {"height": columns[height], "width": columns[width]}
    if channels := find_name(columns, "input_channels", "in_channels", "in_chans"):
        shape["channels"] = columns[channels]
    return shape
