"""Fit our own universal formula on LEMUR, validate it, and write it into the package.

python -m benchmarks.refit.universal DATA [--max-nodes 60]

It writes ``lemur-formula-60``. With another limit on its size, it only prints the scores.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from benchmarks.lemur import ELEVEN, TRUE_COUNTS
from benchmarks.output import print_table
from benchmarks.refit.common import by_row, comparison, findings_for, kept, read_lemur, score
from nas_surrogate import catalog
from nas_surrogate.formula.expression import Expression
from nas_surrogate.formula.operators import Operator
from nas_surrogate.refitting.analysis import Analysis
from nas_surrogate.refitting.gather import gather
from nas_surrogate.refitting.observations import RefitRows
from nas_surrogate.refitting.problem import Problem
from nas_surrogate.refitting.validation import FIXED, FORMULA
from nas_surrogate.surrogates.base import Card
from nas_surrogate.surrogates.formula import Formula
from nas_surrogate.symbolic.algebra import Sum, as_sum

NAME = "lemur-formula-60"
MAX_NODES = 60
# A formula that read the input's size would have no say on images under LEMUR's 28 pixels.
FEATURES = [name for name in (*ELEVEN, *TRUE_COUNTS, "epoch") if name != "height"]
UNSEEN = "Leaving one dataset out"
PREDICTORS = [FORMULA, FIXED, "Linear", "Ridge", "Random forest", "Boosting", "Shipped: universal"]


def make_card(findings: Analysis, rows: RefitRows, inputs: tuple[str, ...]) -> Card:
    unseen = comparison(findings, UNSEEN).scores[FORMULA]
    return Card(
        name=NAME,
        target="accuracy",
        direction="maximize",
        units="z-score",
        ranges={name: (rows.inputs[name].min(), rows.inputs[name].max()) for name in inputs},
        scores={
            "r2_unseen_dataset": round(unseen["R²"].value, 3),
            "spearman_within_epoch_unseen_dataset": round(unseen["Spearman"].value, 3),
        },
        limits=(
            "It predicts accuracy standardised within a dataset. It ranks, and needs an affine "
            "recalibration before it is read as an accuracy.",
            "Fitted on epochs 1, 5 and 50 of image classifiers trained with SGD at a constant "
            "learning rate.",
            "LEMUR dropped runs that stayed near chance, so it underrates the risk of failure.",
        ),
        provenance={
            "fitted_on": catalog.load("lemur-prior").card.provenance["fitted_on"],
            "command": "python -m benchmarks.refit.universal DATA",
        },
    )


def standardised(findings: Analysis, rows: RefitRows) -> Expression:
    """The chosen formula, which is for the average dataset, as a z-score again."""
    mean, spread = np.mean(list(Problem.of(rows).levels.values()), axis=0).tolist()
    nodes = (*findings.formula.expression.nodes, mean, Operator.SUBTRACT, spread, Operator.DIVIDE)
    parts = as_sum(Expression(nodes))
    assert parts is not None
    # Scaling there and back blurs a weight of 1 and an offset of 0, which take no nodes.
    weights = {t: round(w) if abs(abs(w) - 1) < 2e-3 else w for t, w in parts.weights.items()}
    exact = Sum(weights, parts.offset if abs(parts.offset) > 2e-3 else 0.0).nodes()
    assert len(exact) <= next(point.n_nodes for point in findings.front if point.is_chosen)
    return Expression(tuple(float(f"{n:.4g}") if isinstance(n, float) else n for n in exact))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--max-nodes", type=int, default=MAX_NODES)
    args = parser.parse_args()
    rows = gather(read_lemur(args.data), target="accuracy", features=FEATURES, group="dataset")
    findings = kept(
        f"universal-{args.max_nodes}",
        lambda: findings_for(by_row(rows), 240, max_nodes=args.max_nodes),
    )

    unseen = comparison(findings, UNSEEN)
    table = [[name, *(f"{own[p]:.3f}" for p in PREDICTORS)] for name, own in unseen.parts.items()]
    table.append(
        ["Mean", *(f"{np.mean([o[p] for o in unseen.parts.values()]):.3f}" for p in PREDICTORS)]
    )
    table.append(["Spearman within an epoch", *(score(unseen, p, "Spearman") for p in PREDICTORS)])
    table += [[one.title, *(score(one, p) for p in PREDICTORS)] for one in findings.comparisons]
    print_table(["R²", *PREDICTORS], table)

    expression = standardised(findings, rows)
    print(f"{len(expression.nodes)} nodes: {expression}\n", *findings.notes, sep="\n")
    if args.max_nodes == MAX_NODES:
        path = Path(catalog.__file__).parent / "surrogates" / "fitted" / f"{NAME}.json"
        Formula(expression, make_card(findings, rows, expression.inputs)).save(path)


if __name__ == "__main__":
    main()
