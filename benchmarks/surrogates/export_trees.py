"""scikit-learn's fitted trees as a ``TreeEnsemble``, which is stored without pickle."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from nas_surrogate.surrogates.base import Card
from nas_surrogate.surrogates.trees import TreeEnsemble


class _Node(NamedTuple):
    is_leaf: bool
    value: float
    term: int
    threshold: float
    left: int
    right: int
    unknown_left: int


def export_boosting(
    model: Any, terms: Sequence[str], card: Card, *, factor: float = 1.0
) -> TreeEnsemble:
    """A ``HistGradientBoostingRegressor``, with its predictions times ``factor``."""
    fields = ["is_leaf", "value", "feature_idx", "num_threshold", "left", "right"]
    fields.append("missing_go_to_left")
    trees = ([_Node(*node) for node in t.nodes[fields].tolist()] for [t] in model._predictors)
    return _assemble(trees, terms, factor * model._baseline_prediction.item(), factor, card)


def export_forest(model: Any, terms: Sequence[str], card: Card) -> TreeEnsemble:
    """A ``RandomForestRegressor``."""
    trees = []
    for tree in (estimator.tree_ for estimator in model.estimators_):
        left, right = tree.children_left, tree.children_right
        fields = (left < 0, tree.value.ravel(), tree.feature, tree.threshold, left, right)
        trees.append(list(map(_Node, *fields, tree.missing_go_to_left)))
    return _assemble(trees, terms, 0.0, 1 / len(trees), card)


def _assemble(
    trees: Iterable[list[_Node]], terms: Sequence[str], base: float, factor: float, card: Card
) -> TreeEnsemble:
    """Renumber the nodes breadth first, which puts the two children side by side."""
    roots: list[int] = []
    nodes: list[tuple[int, float, int, int]] = []
    for tree in trees:
        roots.append(len(nodes))
        queue = [tree[0]]
        for node in queue:
            if node.is_leaf:
                nodes.append((-1, round(float(node.value) * factor, 6), 0, 0))
                continue
            # A split of known from unknown has an infinite threshold, which JSON cannot hold.
            threshold = min(float(node.threshold), 1e300)
            nodes.append(
                (int(node.term), threshold, roots[-1] + len(queue), int(node.unknown_left))
            )
            queue += [tree[node.left], tree[node.right]]
    names = ("term", "number", "left", "unknown_left")
    columns = dict(zip(names, map(list, zip(*nodes, strict=True)), strict=True))
    return TreeEnsemble(list(terms), base, roots, columns, card)
