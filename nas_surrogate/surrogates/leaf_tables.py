"""Small trees as look-up tables, which for many rows are several times quicker than walking."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nas_surrogate._internal.columns import Floats

Indices = NDArray[np.int64]

_MAX_LEAVES = 32
_MAX_CELLS = 2**22


class LeafTables(NamedTuple):
    """For each term, stretch between its thresholds and tree: one bit per leaf still in reach.

    Just one leaf of a tree is in reach by all of a row's terms.

    Attributes:
        thresholds: By term, rising and ending in infinity, so that only NaN sorts after them.
        masks: By term, a row per stretch and one for NaN, and a column per tree.
        leaves: The value of each tree's 32 leaves, tree after tree.
    """

    thresholds: dict[int, Floats]
    masks: dict[int, NDArray[np.uint32]]
    leaves: Floats

    def add_up(self, values: Floats) -> Floats:
        """The sum of each row's leaves."""
        n_trees = len(self.leaves) // _MAX_LEAVES
        bits = np.full((len(values), n_trees), 2**_MAX_LEAVES - 1, np.uint32)
        for term, masks in self.masks.items():
            bits &= masks.take(self.thresholds[term].searchsorted(values[:, term]), axis=0)
        # As a float, a lone bit has its position in the exponent, plus 127.
        places = bits.astype(np.float32).view(np.int32) >> 23
        return self.leaves.take(places + (np.arange(n_trees) * _MAX_LEAVES - 127)).sum(axis=1)


def tabulate(
    roots: Indices, term: Indices, number: Floats, left: Indices, unknown_left: Indices
) -> LeafTables | None:
    """The tables for the nodes of a ``TreeEnsemble``, or None if they would be too large."""
    thresholds = {
        int(t): np.append(np.unique(number[term == t]), np.inf) for t in np.unique(term[term >= 0])
    }
    if (sum(len(row) + 1 for row in thresholds.values()) + _MAX_LEAVES) * len(roots) > _MAX_CELLS:
        return None
    masks = {
        t: np.full((len(row) + 1, len(roots)), 2**_MAX_LEAVES - 1, np.uint32)
        for t, row in thresholds.items()
    }
    leaves = np.zeros((len(roots), _MAX_LEAVES))
    for tree, root in enumerate(roots):
        nodes, children = [root], {}
        for place, node in enumerate(nodes):
            if term[node] >= 0:
                children[place] = len(nodes)
                nodes += [left[node], left[node] + 1]
            if len(nodes) >= 2 * _MAX_LEAVES:
                return None
        below, n_leaves = [0] * len(nodes), 0
        for place, node in reversed(list(enumerate(nodes))):
            if place not in children:
                below[place], leaves[tree, n_leaves] = 1 << n_leaves, number[node]
                n_leaves += 1
                continue
            to_left, to_right = below[children[place] : children[place] + 2]
            below[place] = to_left | to_right
            column = masks[term[node]][:, tree]
            n_going_left = thresholds[term[node]].searchsorted(number[node]) + 1
            column[:n_going_left] &= ~np.uint32(to_right)
            column[n_going_left:-1] &= ~np.uint32(to_left)
            column[-1] &= ~np.uint32(to_right if unknown_left[node] else to_left)
        for table in masks.values():
            table[:, tree] &= np.uint32(below[0])
    return LeafTables(thresholds, masks, leaves.ravel()) if masks else None
