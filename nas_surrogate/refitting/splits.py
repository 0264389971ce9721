"""The ways in which rows are held out."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import GroupKFold

from nas_surrogate._internal.columns import Flags, Rows
from nas_surrogate.refitting.observations import Labels
from nas_surrogate.refitting.problem import MIN_ROWS, MIN_RUNS, N_FOLDS, Problem

# On either side of a split.
MAX_ROWS = 30_000
_MAX_GROUPS = 10
_MAX_FAMILIES = 5
_MIN_TEST_ROWS = 10
_SIZE_NAME = re.compile(r"(^|_)(height|resolution|res|(img|image|input)_?size)$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class CVSplit:
    """Rows to search on, and rows to score on."""

    name: str
    train: Rows
    test: Rows


@dataclass(frozen=True, eq=False)
class CVSplits:
    """Splits whose test rows are scored together."""

    title: str
    method: str
    splits: list[CVSplit]
    is_by_group: bool = False


def cross_validation(problem: Problem, seed: int) -> CVSplits:
    """Five folds of about equal size."""
    fold = _folds(problem, seed)
    splits = [_split(problem, f"Fold {k + 1}", fold != k, fold == k, seed) for k in range(N_FOLDS)]
    n_units = problem.unit.max() + 1
    unit = "trial" if n_units == len(np.unique(problem.rows.run)) else "architecture"
    method = (
        f"{N_FOLDS} folds, each with its own screening and search. All rows of one {unit} are in "
        "one fold, and each fold's size of formula is chosen on the other folds."
    )
    return CVSplits("Cross-validation", method, splits)


def holdouts(problem: Problem, seed: int) -> Iterator[CVSplits]:
    """Each further way of holding rows out that the log allows."""
    rows, is_held = problem.rows, _folds(problem, seed) < 2
    if rows.group is not None:
        splits = _leave_each_out(problem, rows.group, _MAX_GROUPS, seed)
        method = (
            f"A fresh search without each {rows.group_name}, whose own mean and standard deviation "
            "are taken as known. The fixed formula was found on all rows, and only rescaled."
        )
        yield CVSplits(f"Leaving one {rows.group_name} out", method, splits, is_by_group=True)
    if rows.epoch is not None and len(epochs := np.unique(rows.epoch[rows.epoch > 0])) > 2:
        last = epochs[max(np.searchsorted(epochs, epochs[-1] / 2, side="right") - 1, 1)]
        train, test = (rows.epoch <= last) & ~is_held, (rows.epoch > last) & is_held
        method = f"A fresh search on epochs up to {last:g}, scored on later epochs of other trials."
        splits = _if_enough(problem, train, test, seed)
        yield CVSplits("Leaving the late epochs out", method, splits)
    if rows.family is not None:
        method = f"A fresh search without each of the largest families, up to {_MAX_FAMILIES}."
        splits = _leave_each_out(problem, rows.family, _MAX_FAMILIES, seed)
        yield CVSplits("Leaving one family out", method, splits)
    elif rows.architecture is not None and problem.splits_architectures:
        method = f"A fresh search without each of the commonest, up to {_MAX_FAMILIES}."
        names = np.array([f"Architecture {number + 1}" for number in rows.architecture], object)
        if splits := _leave_each_out(problem, names, _MAX_FAMILIES, seed):
            yield CVSplits("Leaving one architecture out", method, splits)
    if rows.is_latency and (name := input_size_column(problem)):
        sizes, counts = np.unique(rows.inputs[name], return_counts=True)
        is_usual = rows.inputs[name] == sizes[counts.argmax()]
        method = (
            f"A fresh search among the models with {name} = {sizes[counts.argmax()]:g}, scored on "
            "others of that size. A much lower R² means that input size did most of the work."
        )
        splits = _if_enough(problem, is_usual & ~is_held, is_usual & is_held, seed)
        yield CVSplits("At one input size", method, splits)


def input_size_column(problem: Problem) -> str | None:
    """The input that gives the size of the images, if there is one and it varies."""
    inputs = problem.rows.inputs
    return next((n for n, x in inputs.items() if _SIZE_NAME.search(n) and np.ptp(x)), None)


def _folds(problem: Problem, seed: int) -> Rows:
    # GroupKFold balances the folds' rows, and breaks ties by label, so the labels are shuffled.
    labels = np.random.default_rng(seed).permutation(problem.unit.max() + 1)[problem.unit]
    fold = np.empty(len(problem), dtype=np.intp)
    for number, (_, test) in enumerate(GroupKFold(N_FOLDS).split(labels, groups=labels)):
        fold[test] = number
    return fold


def _leave_each_out(problem: Problem, labels: Labels, n_most: int, seed: int) -> list[CVSplit]:
    names, codes, counts = np.unique(labels.astype(str), return_inverse=True, return_counts=True)
    return [
        split
        for code in np.sort(np.argsort(-counts, kind="stable")[:n_most])
        for split in _if_enough(problem, codes != code, codes == code, seed, str(names[code]))
    ]


def _if_enough(
    problem: Problem, train: Flags, test: Flags, seed: int, name: str = ""
) -> list[CVSplit]:
    has_enough = train.sum() >= MIN_ROWS and len(np.unique(problem.rows.run[train])) >= MIN_RUNS
    if has_enough and test.sum() >= _MIN_TEST_ROWS and np.ptp(problem.y[test]):
        return [_split(problem, name, train, test, seed)]
    return []


def _split(problem: Problem, name: str, train: Flags, test: Flags, seed: int) -> CVSplit:
    return CVSplit(name, problem.thin(MAX_ROWS, seed, train), problem.thin(MAX_ROWS, seed, test))
