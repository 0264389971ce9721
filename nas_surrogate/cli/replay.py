"""``nas-surrogate replay``: what we and Optuna would have found and spent on recorded runs."""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Mapping
from typing import Any

import optuna

from nas_surrogate.cli.output import Result, check_outputs, format_table
from nas_surrogate.logs.layouts import ColumnChoice
from nas_surrogate.optuna import SurrogatePruner
from nas_surrogate.replay.arena import N_TRIALS
from nas_surrogate.replay.comparison import compare
from nas_surrogate.replay.plot import save_plot
from nas_surrogate.replay.reading import read_pool
from nas_surrogate.replay.summary import SHARES
from nas_surrogate.replay.task import task_of

_FEW_RUNS = 100


def run(args: argparse.Namespace) -> Result:
    """Run whole searches in which the recorded runs stand in for training."""
    check_outputs([args.plot], [args.source])
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    named = {name: getattr(args, name) for name in ("run", "step", "value", "seconds", "params")}
    columns = ColumnChoice(**named, where=dict(args.where or ()))
    pool = read_pool(args.source, study=args.study, direction=args.direction, columns=columns)
    make_pruner = functools.partial(
        SurrogatePruner,
        args.surrogate,
        max_steps=None if pool.is_ragged else pool.n_steps,
        max_reject_rate=args.max_reject_rate,
        mode=args.mode,
    )
    make_pruner()  # A bad option is refused before the wait.
    task, n_runs = task_of(pool), len(pool.runs)
    ranked = sorted(task.results.tolist(), reverse=pool.sign > 0)
    winning = ranked[math.ceil(args.top * n_runs) - 1]
    # A front takes more trials to fill.
    budget = task.budget * (2 if len(pool.objectives) > 1 else 1)
    options = {"budget": budget, "n_seeds": args.seeds, "winning_result": winning}
    rows = compare(task, make_pruner, use_gate=not args.no_gate, **options)
    unit, n_trials = "seconds" if pool.has_seconds else "epochs", min(N_TRIALS, task.max_trials)
    costs = (budget * pool.costs.mean() * SHARES).tolist()
    facts = {
        "source": pool.name,
        "n_runs": n_runs,
        "n_steps": pool.n_steps,
        "n_trials": n_trials,
        "seeds": args.seeds,
        "objectives": pool.objectives,
        "top": args.top,
        "winning_value": winning,
        "unit": unit,
        "progress_at": costs,
        "notes": pool.notes,
        "contenders": rows,
        "plot": args.plot,
    }
    key = [
        f"Best value, gain and {unit} are those of {n_trials} trials. Gain is over Optuna's "
        "defaults, in standard deviations of your runs.",
        f"Speed-up is the {unit} that Optuna's best pruner needs for the same result, over that "
        "row's.",
        f"A winner is in the best {args.top:.0%} of runs ({winning:.4g} or better). It is lost if "
        "it was proposed and never finished.",
    ]
    if len(pool.objectives) > 1:
        key.append(
            "Gain and speed-up are for the whole front: the best results within bounds on the "
            "other objectives that 5%, 20%, 50% and all of your runs meet."
        )
    if n_runs < _FEW_RUNS:
        key.append(
            "Caution: a search uses at most half of the runs, so these are short, and hinge on a "
            f"few winners. {_FEW_RUNS} runs or more tell better."
        )
    if args.plot is None:
        key.append("For a plot of progress against cost, add --plot replay.png.")
    else:
        progress = {name: row["progress"] for name, row in rows.items()}
        try:
            save_plot(args.plot, pool.name, costs, unit, progress)
            key.append(f"Saved the plot as {args.plot}.")
        except (OSError, ValueError) as error:
            # The result took minutes, and is printed all the same.
            facts |= {"plot": None, "error": f"The plot was not saved: {error}"}
    source = "\n".join([f"{pool.name}: {n_runs} runs.", *pool.notes])
    method = (
        f"Each row sums up {args.seeds} searches, in which the nearest recorded run answers each "
        "proposal:"
    )
    return Result(facts, [source, method, _table(rows, unit), "\n".join(key)])


def _table(rows: Mapping[str, Any], unit: str) -> str:
    header = ["Sampler, pruner", "Best value", "Gain", unit.capitalize(), "Speed-up"]
    header += ["95% interval", "Winners lost"]
    cells = [
        [
            name,
            f"{row['value']:.4g}",
            f"{row['gain']:+.2f}",
            f"{row['cost']:,.{0 if row['cost'] >= 100 else 2}f}",
            f"{row['speed_up']:.2f}",
            "{:.2f} to {:.2f}".format(*row["interval"]),
            "" if math.isnan(row["winners_lost"]) else f"{row['winners_lost']:.0%}",
        ]
        for name, row in rows.items()
    ]
    return format_table([header, *cells], right=range(1, len(header)))
