"""Numbering the rows that belong together."""

from __future__ import annotations

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from nas_surrogate.refitting.observations import Rows


def number_rows(table: pd.DataFrame) -> Rows:
    """A number from 0 for each row, which equal rows share. Missing cells equal each other."""
    numbers, n_possible = np.zeros(len(table), np.int64), 1
    for _, cells in table.items():
        codes, levels = pd.factorize(cells)
        base = len(levels) + 1
        if n_possible * base >= 2**63:
            numbers, n_possible = pd.factorize(numbers)[0], len(table)
        numbers, n_possible = numbers * base + codes + 1, n_possible * base
    return pd.factorize(numbers)[0]


def link(*numberings: Rows) -> Rows:
    """A number from 0 for each row, shared by rows that any chain of the numberings joins."""
    n_rows = len(numberings[0])
    firsts = []
    for numbers in numberings:
        _, first, inverse = np.unique(numbers, return_index=True, return_inverse=True)
        firsts.append(first[inverse])
    ends = np.tile(np.arange(n_rows), len(numberings)), np.concatenate(firsts)
    graph = coo_array((np.ones(len(ends[0]), bool), ends), shape=(n_rows, n_rows))
    return np.asarray(connected_components(graph, directed=False)[1], np.intp)
