"""``nas-surrogate replay``: what we and Optuna would have found and spent on recorded runs."""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nas_surrogate.cli.output import check_outputs, format_table

_FEW_RUNS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add(
        "source",
        help="an Optuna database URL, SQLite file or journal file; an NNI experiment's folder, "
        "database or export; or a table of curves as CSV, .xlsx, Parquet, JSON or JSON Lines",
    )
    add("--study", help="the study's name, if the storage holds several")
    add("--seeds", type=int, default=16, help="searches per row (default: %(default)s)")
    add(
        "--top",
        type=float,
        default=0.05,
        help="the share of runs that count as winners (default: %(default)s)",
    )
    add("--plot", type=Path, metavar="FILE", help="save progress against cost, as PNG, SVG or PDF")
    add("--surrogate", metavar="NAME_OR_FILE", help="our prior, or none (default: the default one)")
    add("--mode", choices=("safe", "fast"), default="safe", help="our pruner's (default: safe)")
    add("--max-reject-rate", type=float, default=0.7, help="our gate's cap (default: %(default)s)")
    add("--no-gate", action="store_true", help="use our pruner without gate()")

    add = parser.add_argument_group(
        "tables", "Columns with usual names need no option."
    ).add_argument
    add("--direction", choices=("maximize", "minimize"), help="which way the value is better")
    add("--run", metavar="COLUMN", help="the column that tells runs apart")
    add("--step", metavar="COLUMN", help="the column of epochs")
    add("--value", metavar="COLUMN", help="the column of reported values")
    add("--seconds", metavar="COLUMN", help="the column of times")
    add("--params", metavar="COLUMN", nargs="*", help="the columns of hyperparameters")
    add(
        "--where",
        type=_condition,
        action="append",
        metavar="COLUMN=VALUE",
        help="read only these rows; may be repeated",
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Run whole searches in which the recorded runs stand in for training."""
    if args.seeds < 2:
        raise ValueError(f"--seeds must be at least 2, but got {args.seeds}.")
    if not 0 < args.top < 1:
        raise ValueError(f"--top must be a share between 0 and 1, but got {args.top:g}.")
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, but got {str(args.plot)!r}.")
    check_outputs([str(args.plot)] if args.plot else [], [args.source])

    import optuna

    from nas_surrogate.logs.layouts import ColumnChoice
    from nas_surrogate.optuna import SurrogatePruner
    from nas_surrogate.replay.arena import N_TRIALS
    from nas_surrogate.replay.comparison import compare
    from nas_surrogate.replay.reading import read_pool
    from nas_surrogate.replay.summary import SHARES
    from nas_surrogate.replay.task import task_of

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
    result: dict[str, Any] = {
        "source": pool.name,
        "n_runs": n_runs,
        "n_steps": pool.n_steps,
        "n_trials": min(N_TRIALS, task.max_trials),
        "seeds": args.seeds,
        "objectives": pool.objectives,
        "top": args.top,
        "winning_value": winning,
        "unit": "seconds" if pool.has_seconds else "epochs",
        "progress_at": (budget * pool.costs.mean() * SHARES).tolist(),
        "notes": pool.notes,
        "contenders": compare(task, make_pruner, use_gate=not args.no_gate, **options),
        "plot": args.plot,
    }
    if args.plot is not None:
        from nas_surrogate.replay.plot import save_plot

        progress = {name: row["progress"] for name, row in result["contenders"].items()}
        try:
            save_plot(args.plot, pool.name, result["progress_at"], result["unit"], progress)
        except (OSError, ValueError) as error:
            # The result took minutes, and is printed all the same.
            result |= {"plot": None, "error": f"The plot was not saved: {error}"}
    return result


def render(result: Mapping[str, Any]) -> str:
    """The comparison as a table."""
    unit, n_trials = result["unit"], result["n_trials"]
    header = ["Sampler, pruner", "Best value", "Gain", unit.capitalize(), "Speed-up"]
    header += ["95% interval", "Winners lost"]
    rows = [
        [
            name,
            f"{row['value']:.4g}",
            f"{row['gain']:+.2f}",
            f"{row['cost']:,.{0 if row['cost'] >= 100 else 2}f}",
            f"{row['speed_up']:.2f}",
            "{:.2f} to {:.2f}".format(*row["interval"]),
            "" if math.isnan(row["winners_lost"]) else f"{row['winners_lost']:.0%}",
        ]
        for name, row in result["contenders"].items()
    ]
    key = [
        f"Best value, gain and {unit} are those of {n_trials} trials. Gain is over Optuna's "
        "defaults, in standard deviations of your runs.",
        f"Speed-up is the {unit} that Optuna's best pruner needs for the same result, over that "
        "row's.",
        f"A winner is in the best {result['top']:.0%} of runs ({result['winning_value']:.4g} or "
        "better). It is lost if it was proposed and never finished.",
    ]
    if len(result["objectives"]) > 1:
        key.append(
            "Gain and speed-up are for the whole front: the best results within bounds on the "
            "other objectives that 5%, 20%, 50% and all of your runs meet."
        )
    if result["n_runs"] < _FEW_RUNS:
        key.append(
            "Caution: a search uses at most half of the runs, so these are short, and hinge on a "
            f"few winners. {_FEW_RUNS} runs or more tell better."
        )
    if result["plot"]:
        key.append(f"Saved the plot as {result['plot']}.")
    elif "error" not in result:
        key.append("For a plot of progress against cost, add --plot replay.png.")
    sections = [
        "\n".join([f"{result['source']}: {result['n_runs']} runs.", *result["notes"]]),
        f"Each row sums up {result['seeds']} searches, in which the nearest recorded run answers "
        "each proposal:",
        format_table([header, *rows], right=range(1, len(header))),
        "\n".join(key),
    ]
    return "\n\n".join(sections)


def _condition(text: str) -> tuple[str, str]:
    column, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected COLUMN=VALUE, but got {text!r}")
    return column.strip(), value.strip()
