"""Telling a table's results, identifiers, outcomes and model features from its settings."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsInt

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from nas_surrogate._internal.columns import Floats, Rows
from nas_surrogate.features.record import Features
from nas_surrogate.names import (
    COUNT_NAMES,
    FALLING,
    HELD_OUT,
    MS_NAMES,
    RISING,
    SHAPE_NAMES,
    START_NAMES,
    STEP_NAMES,
    VALUE_NAMES,
    count_of,
    direction_of,
    effect_of,
    find_name,
    is_identifier_name,
    is_input_name,
    is_latency_name,
    is_metric_name,
    is_outcome_name,
    is_spread_name,
    listing,
    words_in_order,
    words_of,
)
from nas_surrogate.tables.columns import as_numbers

_PLAIN_NAMES = ["target", "objective", "y", "result", "metric"]
_ROW_NUMBER_NAMES = ["#", "no", "nr", "num", "i", "iter", "iteration", "step"]
_REMARK_WORDS = {
    *("note", "notes", "remark", "remarks", "comment", "comments", "description", "tags", "path"),
    *("file", "filename", "dir", "logdir", "url", "host", "hostname", "user", "author", "commit"),
    *("token", "secret", "password", "credentials", "apikey", "key"),
}
_MOMENT_NAMES = [*START_NAMES[:4], "ts", "when", "day", "ended", "logged", "ended_at"]
# Narrow enough that layer sizes such as 1024-64-10 are no date.
_YEAR, _DAY, _MONTH = r"(?:199|20[0-3])\d", r"[0-3]?\d", r"(?:[0-3]?\d|[^\W\d]{3,9})"
_DATE = re.compile(
    rf"(?:{_YEAR}[-/.]{_DAY}[-/.]{_DAY}|(?:{_DAY}[-/. ]+{_MONTH}|{_MONTH} {_DAY})[-/., ]+{_YEAR})"
    r"(?:,?[T ]\d\d?:\d\d.*)?"
)
_LEMUR = ["nn_flops", "nn_total_layers", "nn_max_depth", "nn_has_attention", "nn_has_residual"]
_LEMUR += ["nn_dropout_count"]
_N_SAMPLE_ROWS = 2000
_STATISTICS = {"min", "max", "mean", "median", "avg", "std", "sd", "var", "log", "norm", "pct", "z"}


@dataclass
class Diagnostics:
    """What the user is told about a reading. Warnings call a result into question.

    Trials by state and dropped rows by cause are in ``counts``. The trials that lose their value
    are in ``lost`` too.
    """

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    lost: Counter[str] = field(default_factory=Counter)

    def count(self, what: str, number: SupportsInt) -> None:
        """Add to a count. One that comes to zero is not shown."""
        self.counts += Counter({what: int(number)})

    def left_out(self, why: str, columns: Sequence[str]) -> None:
        """Say why some columns are no inputs, if there are any."""
        if columns:
            self.notes.append(f"Left out {why}: {listing(columns, 12)}.")


# The result


def find_value(names: Sequence[str]) -> str | None:
    """The one of ``names`` that is likeliest to hold a run's result, if any stands out."""
    usable = [n for n in names if not _is_in_a_series(n, names) and not is_spread_name(n)]
    if found := find_name(usable, *VALUE_NAMES, *_PLAIN_NAMES):
        return found
    metrics = [name for name in usable if is_metric_name(name)]
    clear = [name for name in metrics if words_of(name) & {*RISING}] or metrics
    if not clear and (found := find_name(usable, MS_NAMES[0], "latency", *MS_NAMES)):
        return found
    clear = clear or [name for name in usable if is_latency_name(name)]
    return clear[0] if len(clear) == 1 else None


def unclear_value(names: Sequence[str], option: str | None, hint: str = "") -> ValueError:
    """The error for when ``find_value`` finds none. ``option`` is how the user can name it."""
    ranked = sorted(names, key=lambda name: not (is_metric_name(name) or is_latency_name(name)))
    cure = f"Name it with {spelled(option)}" if option else "Call it accuracy, loss or the like"
    choices = listing(ranked, 60) or "no column, as none holds numbers"
    return ValueError(
        f"It is not clear which value is the result. {cure}, out of: {choices}.{hint}"
    )


def doubts_on_direction(name: str, values: Floats) -> list[str]:
    """A warning if a loss has another sign than its name, which gave the direction, implies."""
    direction, known = direction_of(name), values[np.isfinite(values)]
    signs = known if direction == "maximize" else -known
    if direction is None or not words_of(name) & {*FALLING} or not len(known) or signs.min() <= 0:
        return []
    side, other = ("above", "minimize") if direction == "maximize" else ("below", "maximize")
    return [
        f"{name} is {direction}d, going by its name, but is always {side} 0. If that is the "
        f"wrong way, add --direction {other}."
    ]


def spelled(option: str) -> str:
    """A flag as it is, and a keyword argument beside its flag."""
    return option if option.startswith("--") else f"{option}= (--{option})"


def _is_in_a_series(name: str, siblings: Iterable[Hashable]) -> bool:
    """Whether ``f1`` is the first of several features, and so no F1 score."""
    return bool(re.fullmatch("[fF]1", name) and find_name(siblings, "f0", "f2"))


# Settings


def input_columns(
    table: pd.DataFrame,
    values: Floats,
    target: str,
    roles: Collection[str] = (),
    grouped: Sequence[str] = (),
    diagnostics: Diagnostics | None = None,
) -> list[str]:
    """The columns that are known before training, apart from those with other ``roles``."""
    diagnostics = diagnostics or Diagnostics()
    names = [name for name in map(str, table) if name not in roles]
    # A table that groups its parameters has said which they are.
    if grouped:
        known = {*grouped, *find_feature_columns(table).values()}
        others = [name for name in names if name not in known]
        diagnostics.left_out("as neither parameters nor features", others)
        return [name for name in names if name in known]
    sample = sample_rows(len(table))
    results = pd.DataFrame({"value": values[sample]})
    outcomes, identifiers, copies = [], [], []
    validated = {_stem(name) for name in (*names, target) if _is_validation_metric(name)}
    for name in names:
        cells = table[name]
        is_twin = _stem(name) in validated and cells.dtype.kind == "f"
        if is_twin or _is_outcome(cells, table) or find_name([name], "run_epochs"):
            outcomes.append(name)
        elif is_identifier(cells) or (roles and find_name([name], *STEP_NAMES)):
            identifiers.append(name)
        elif _is_statistic(name, target) or is_copy(cells.iloc[sample], results):
            copies.append(name)
    kept = [name for name in names if name not in {*outcomes, *identifiers, *copies}]
    # With nothing else to learn from, the user must mean the target to follow this column.
    if copies and not roles and all(table[name].nunique() <= 1 for name in kept):
        diagnostics.warnings.append(
            f"{listing(copies)} may only repeat {target}, but is all there is."
        )
        kept, copies = kept + copies, []
    diagnostics.left_out("as identifiers", identifiers)
    diagnostics.left_out("as outcomes or times", outcomes)
    diagnostics.left_out(f"for repeating {target}", copies)
    return kept


def find_feature_columns(table: pd.DataFrame) -> dict[str, str]:
    """The column of each model feature that the table has."""
    names = [*Features(params=0, macs=0).columns(), *_LEMUR, *SHAPE_NAMES, *COUNT_NAMES]
    numeric = table.iloc[:0].select_dtypes(["number", "bool"], exclude="timedelta")
    found = {n: c for n in names if (c := find_name(numeric, n, *COUNT_NAMES.get(n, ())))}
    # These are also common names of hyperparameters, so they count only in their usual company.
    doubtful = [] if found.keys() >= set(SHAPE_NAMES) else [*SHAPE_NAMES]
    if find_name(numeric, "true_macs") is None:
        doubtful.append("depth")
    return {name: column for name, column in found.items() if name not in doubtful}


def is_identifier(cells: pd.Series[Any]) -> bool:
    """Whether a column names, numbers or annotates the rows."""
    name = str(cells.name)
    if is_identifier_name(name):
        return True
    if not pd.api.types.is_numeric_dtype(cells):
        return bool(words_of(name) & _REMARK_WORDS)
    is_whole = pd.api.types.is_integer_dtype(cells)
    return is_whole and bool(find_name([name], *_ROW_NUMBER_NAMES)) and cells.is_unique


def _is_outcome(cells: pd.Series[Any], siblings: Iterable[Hashable]) -> bool:
    """Whether a column's name or type says that it is known only after training."""
    name, is_numeric = str(cells.name), pd.api.types.is_numeric_dtype(cells)
    # A file keeps durations and dates as text or as plain numbers.
    if cells.dtype.kind in "mM" or find_name([name], *_MOMENT_NAMES):
        return True
    some = cells.dropna().head(20)
    if not is_numeric and len(some) and all(_DATE.fullmatch(str(cell)) for cell in some):
        return True
    # As a whole number it is the bits of a float.
    if is_numeric and "precision" in words_of(name) and (some.astype(float) % 1 > 0).any():
        return True
    return not _is_in_a_series(name, siblings) and is_outcome_name(name, is_numeric=is_numeric)


def _is_validation_metric(name: str) -> bool:
    return bool(words_of(name) & {*HELD_OUT, "test"}) and is_outcome_name(name)


def _stem(name: str) -> tuple[str, ...]:
    """What ``train_mcc``, ``mcc`` and ``validation_mcc`` share."""
    splits = (*HELD_OUT, "test", "train", "training")
    return tuple(word for word in words_in_order(name) if word not in splits)


def _is_statistic(name: str, target: str) -> bool:
    """Whether a name is the target's with a word such as ``std``."""
    words, own = set(words_in_order(name)), set(words_in_order(target))
    is_related = words - _STATISTICS == own - _STATISTICS or words <= {"std", "sd"}
    return is_related and bool(words & _STATISTICS)


def sample_rows(n_rows: int) -> Rows:
    """Enough rows to compare columns on, evenly spaced."""
    return np.linspace(0, n_rows - 1, min(n_rows, _N_SAMPLE_ROWS)).astype(np.intp)


# Columns that hold a result again, perhaps rescaled or as an error

# Each as a factor and a shift.
_FORMS = [(1, 0), (-1, 0), (-1, 1), (-1, 100), (0.01, 0), (100, 0), (-0.01, 1), (1e-3, 0), (1e3, 0)]
# Shares of the result's own spread: for a copy, and for what may be another score.
_NEAR, _SUSPICIOUSLY_NEAR = 0.02, 0.25
# A rank correlation above what any sampler leaves between its parameters.
_RELATED = 0.5
_MIN_RESULTS = 10
# Beyond this, sums overflow.
_HUGE = 1e100
# What is lost in writing four significant digits.
_RELATIVE_ROUNDING = 5e-4


def is_copy(cells: pd.Series[Any], results: pd.DataFrame) -> bool:
    """Whether a column is one of the results, apart from scale and rounding."""
    if not pd.api.types.is_numeric_dtype(cells) or is_input_name(str(cells.name)):
        return False
    forms = _near_forms(cells.to_numpy(float, na_value=np.nan), results, _NEAR)
    return any(np.mean(gaps <= rounding) >= 0.9 for gaps, rounding in forms)


def without_suspects(
    settings: pd.DataFrame,
    results: pd.DataFrame,
    target: str,
    option: str,
    diagnostics: Diagnostics,
) -> list[str]:
    """Without the columns that behave like scores, whatever their names. Each trial has one row.

    A setting seldom has the result's own values, nor do several have it as their average, as
    sensitivity and specificity have accuracy, nor do the other settings foretell it. One that only
    ranks like the result may be the setting that decides it, and stays, with a warning.
    """
    final, names = results.iloc[:, 0], list(map(str, settings))
    if final.nunique() < _MIN_RESULTS:
        return names
    unknown = (n for n in names if not (is_input_name(n) or effect_of(n) or count_of(n)))
    numbers = {n: x for n in unknown if (x := as_numbers(settings[n])) is not None}
    table = pd.DataFrame(numbers, index=final.index)
    table = table.loc[:, table.nunique() >= final.nunique() / 2]
    likeness = table.rank().corrwith(final.rank()).abs()
    # A letter or two is a variable's name.
    worded = [n for n in map(str, table) if len(re.sub(r"[\W\d_]", "", n)) > 2]
    suspects = [n for n in worded if any(_near_forms(numbers[n], results, _SUSPICIOUSLY_NEAR))]
    likeliest = likeness[worded].nlargest(min(10, len(table) // 3)).index
    # Unlike a size or a count, another score is a fraction on the result's scale.
    is_score = table.abs().median() <= max(1, 3 * final.abs().clip(upper=_HUGE).median())
    is_score &= (table % 1 > 0).any() & table.columns.isin(worded) & (not _is_cost(target))
    foretold = _foretold(settings, list(table.columns[is_score & (likeness > _RELATED)]), final)
    suspects = list(dict.fromkeys((suspects or _averaged(table[likeliest], final)) + foretold))
    how = f"with {spelled(option)}" if option else "as a group of columns, such as params.lr"
    cure = f"If that is wrong, name the inputs {how}."
    if suspects and any(settings[n].nunique() > 1 for n in names if n not in suspects):
        diagnostics.warnings.append(
            f"Left out as likely outcomes, since they nearly give {target}: {listing(suspects)}. "
            f"{cure}"
        )
        return [name for name in names if name not in suspects]
    alike = likeness.index[likeness > np.where(is_score, 0.9, 0.9995)]
    if len(names) > 1 and (suspects := list(dict.fromkeys([*suspects, *alike]))):
        diagnostics.warnings.append(
            f"{listing(suspects)} follows {target} almost exactly, but is taken as known before "
            f"training. {cure}"
        )
    return names


def _is_cost(target: str) -> bool:
    """A time or a size rightly follows from amounts of work that other settings foretell."""
    return is_latency_name(target) or bool(direction_of(target) and not is_metric_name(target))


def _foretold(settings: pd.DataFrame, scores: list[str], result: pd.Series[Any]) -> list[str]:
    """Those of ``scores`` that follow the result which the other settings lead one to expect.

    A setting does not, however much it matters, since it is chosen apart from the others.
    """
    if not scores:
        return []
    settings, ranks = settings[result.notna()], result.dropna().rank()
    others = settings.drop(columns=[*scores, *find_feature_columns(settings).values()])
    terms: list[Any] = [np.zeros(len(ranks))]
    for _, cells in others.items():
        if (numbers := as_numbers(cells)) is None:
            terms += [(cells == level).fillna(False) for level in cells.value_counts().index[:12]]
        else:
            places = (pd.Series(numbers).rank(pct=True) - 0.5).fillna(0)
            terms += [places, places**2]
    x, y = np.array(terms, float).T, (ranks - ranks.mean()).to_numpy()
    x = (x - x.mean(axis=0)) / x.std(axis=0).clip(1e-9)
    # Ridge regression, with each trial predicted from the others.
    inverse = np.linalg.inv(x @ x.T + len(terms) / 2 * np.eye(len(y)))
    expected = pd.Series((y - inverse @ y / inverse.diagonal()).round(6), ranks.index)
    own = settings[scores].astype(float).rank()
    with np.errstate(all="ignore"):
        agreement = own.corrwith(expected) * own.corrwith(ranks).map(np.sign)
    # An adaptive sampler moves its parameters together, which shows as a drift over the trials.
    drift = own.corrwith(own.index.to_series()).abs()
    chance = np.maximum((_RELATED / 2 + drift).clip(upper=_RELATED), 2.5 / np.sqrt(own.count()))
    return list(own.columns[agreement > chance])


def _averaged(table: pd.DataFrame, result: pd.Series[Any]) -> list[str]:
    """The columns of which the result is nearly a weighted average, if there are such."""
    is_known = (table.abs() < _HUGE).all(axis=1) & (result.abs() < _HUGE)
    x, y = table[is_known].to_numpy(float), result[is_known].to_numpy(float)
    if len(y) < _MIN_RESULTS or x.shape[1] < 2:
        return []
    weights = nnls(x, y)[0]
    is_near = np.abs(x @ weights - y).mean() < _SUSPICIOUSLY_NEAR * _spread(y)
    is_average = is_near and abs(weights[weights > 0.05].sum() - 1) < 0.1
    return list(map(str, table.columns[weights > 0.05])) if is_average else []


def _spread(values: Floats) -> float:
    return float(np.abs(values - np.median(values)).mean())


def _near_forms(
    column: Floats, results: pd.DataFrame, near: float
) -> Iterator[tuple[Floats, Floats]]:
    """For each form that is near: each row's gap, and the most of it that rounding can explain."""
    factors, shifts = np.array(_FORMS).T[:, :, None]
    for result in results.to_numpy(float).T:
        is_known = (np.abs(column) < _HUGE) & (np.abs(result) < _HUGE)
        x, y = column[is_known], result[is_known]
        if len(y) < 3:
            continue
        gaps = np.abs(factors * x + shifts - y)
        for form in np.flatnonzero(gaps.mean(axis=1) < near * _spread(y)):
            last_places = abs(factors[form]) * _last_place(x) + _last_place(y)
            yield gaps[form], last_places / 2 + _RELATIVE_ROUNDING * np.abs(y)


def _last_place(numbers: Floats) -> float:
    """The unit to which the numbers are rounded, or 0 if they have many decimals."""
    places = (n for n in range(7) if np.allclose(numbers, numbers.round(n), rtol=1e-7, atol=0))
    return 10.0 ** -next(places, np.inf)
