"""``nas-surrogate replay``: what we and Optuna would have found and spent on recorded runs."""

from __future__ import annotations

import argparse
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nas_surrogate._internal.files import write_atomically
from nas_surrogate.cli.output import format_table

if TYPE_CHECKING:
    from nas_surrogate.optuna import SurrogatePruner
    from nas_surrogate.replay.pool import Pool
    from nas_surrogate.replay.search import Search
    from nas_surrogate.replay.summary import Unit

_OURS = "surrogate"
_SEARCH_PEERS = ("median", "halving", "hyperband")
# Each search goes on for this many full runs, so that its best value can be compared at that cost.
_BUDGET_FULL_RUNS = 10
_MIN_WINNERS = 5
_MAX_WHOLE_SEARCHES = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add(
        "source",
        help="an Optuna database URL, SQLite file or journal file; an NNI experiment's folder, "
        "database or export; or a table of curves as CSV, .xlsx, Parquet, JSON or JSON Lines",
    )
    add("--study", help="the study's name, if the storage holds several")
    add(
        "--seeds",
        type=int,
        default=100,
        help=f"searches per pruner (default: %(default)s); up to {_MAX_WHOLE_SEARCHES} per sampler",
    )
    add(
        "--top",
        type=float,
        default=0.05,
        help="the share of runs that count as winners (default: %(default)s)",
    )
    add(
        "--plot", type=Path, metavar="FILE", help="save best value against cost, as PNG, SVG or PDF"
    )
    add("--surrogate", metavar="NAME_OR_FILE", help="our prior, or none (default: the default one)")
    add("--mode", choices=("safe", "fast"), default="safe", help="our pruner's (default: safe)")
    add("--max-reject-rate", type=float, default=0.7, help="our gate's cap (default: %(default)s)")
    add("--finish-by", type=int, metavar="N", help="our pruner's finish_by (default: its own)")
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
    """Run whole searches on the runs, and replay the same random draws to every pruner."""
    if args.seeds < 2:
        raise ValueError(f"--seeds must be at least 2, but got {args.seeds}.")
    if not 0 < args.top < 1:
        raise ValueError(f"--top must be a share between 0 and 1, but got {args.top:g}.")
    if args.plot is not None:
        _check_plot(args.plot)

    import optuna
    from tqdm import tqdm

    from nas_surrogate.optuna import SurrogatePruner
    from nas_surrogate.replay.peers import PEERS, make_peer
    from nas_surrogate.replay.search import search

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    pool = _read_pool(args)
    ours = SurrogatePruner(
        args.surrogate,
        max_steps=pool.n_steps,
        max_reject_rate=args.max_reject_rate,
        finish_by=args.finish_by,
        mode=args.mode,
    )
    budget = _BUDGET_FULL_RUNS * pool.n_steps
    searches: dict[str, list[Search]] = {name: [] for name in (_OURS, *PEERS)}
    for seed in tqdm(range(args.seeds), desc="Replaying", unit="seed", leave=False, disable=None):
        for name, results in searches.items():
            pruner = ours if name == _OURS else make_peer(name, pool.n_steps)
            options = {"top": args.top, "min_steps": budget, "use_gate": not args.no_gate}
            results.append(search(pool, pruner, seed, **options))
    units: list[Unit] = ["steps", "seconds"] if pool.has_seconds else ["steps"]
    result = {
        "source": pool.name,
        "n_runs": len(pool.runs),
        "n_steps": pool.n_steps,
        "direction": pool.direction,
        "top": args.top,
        "winning_value": pool.sign * pool.winning_score(args.top),
        "seeds": args.seeds,
        "budget_steps": budget,
        "notes": [*pool.notes, *_cautions(pool, args.top)],
        "searches": _whole_searches(pool, ours, args) if pool.distributions else None,
        "pruners": {name: _summarise(pool, s, units, budget) for name, s in searches.items()},
        "saving": {unit: _saving(searches, unit) for unit in units},
        "plot": args.plot,
    }
    if args.plot is not None:
        try:
            _save_plot(args.plot, pool, searches, budget, args.top)
        except (OSError, ValueError) as error:
            # The result took minutes, and is printed all the same.
            result |= {"plot": None, "error": f"The plot was not saved: {error}"}
    return result


def render(result: Mapping[str, Any]) -> str:
    """The comparison as a table."""
    units = {"steps": "Epochs", "seconds": "Seconds"}
    header = ["Pruner", *(units[unit] for unit in result["saving"]), "Trials", "Gave up"]
    header += ["Winners rejected", "Winners stopped", f"Best in {result['budget_steps']} epochs"]
    rows = [
        [
            name,
            *(f"{row[unit]['value']:,.1f}" for unit in result["saving"]),
            f"{row['n_trials']:,.0f}",
            *(f"{row[key]:.0%}" for key in ("gave_up", "winners_rejected", "winners_stopped")),
            f"{row['best_within_budget']:.4g}",
        ]
        for name, row in result["pruners"].items()
    ]
    savings = [
        f"In {units[unit].lower()}, the best peer ({saving['peer']}) costs {saving['value']:.2f} "
        f"times what ours does (95% interval {saving['low']:.2f} to {saving['high']:.2f})."
        for unit, saving in result["saving"].items()
    ]
    sections = [
        "\n".join([f"{result['source']}: {result['n_runs']} runs.", *result["notes"]]),
        *_render_searches(result["searches"]),
        "With candidates drawn at random, the cost to finish a winner, a run in the best "
        f"{result['top']:.0%} ({result['winning_value']:.4g} or better). Geometric mean of "
        f"{result['seeds']} searches:",
        format_table([header, *rows], right=range(1, len(header))),
        "\n".join(savings),
    ]
    if result["plot"]:
        sections.append(f"Saved the plot as {result['plot']}.")
    elif "error" not in result:
        sections.append("For a plot of best value against cost, add --plot replay.png.")
    return "\n\n".join(sections)


def _render_searches(found: Mapping[str, Any] | None) -> list[str]:
    if found is None:
        return []
    header = ["Sampler and pruner", "Best value", "Gain", "Epochs", "Speed-up"]
    rows = [
        [
            name,
            f"{r['value']:.4g}",
            f"{r['gain']:+.2f}",
            f"{r['steps']:,.0f}",
            f"{r['speed_up']:.2f}",
        ]
        for name, r in found["contenders"].items()
    ]
    return [
        f"Searches of {found['n_trials']} trials, in which the sampler chooses and the nearest "
        f"recorded run answers. Means of {found['seeds']} searches:",
        format_table([header, *rows], right=range(1, len(header))),
        "Gain is over Optuna's defaults, in standard deviations of your runs. Speed-up is the "
        "epochs that Optuna's best pruner needs for the same result, over that row's.",
    ]


def _whole_searches(pool: Pool, ours: SurrogatePruner, args: argparse.Namespace) -> dict[str, Any]:
    import warnings

    import numpy as np
    import optuna
    from tqdm import tqdm

    from nas_surrogate.optuna import SurrogateSampler
    from nas_surrogate.replay import arena
    from nas_surrogate.replay.peers import make_peer

    task, n_seeds = arena.Task(pool), min(args.seeds, _MAX_WHOLE_SEARCHES)
    peers = {f"TPE, {name}": make_peer(name, pool.n_steps) for name in _SEARCH_PEERS}
    pruners = {**peers, f"TPE, {_OURS}": ours, f"{_OURS}, {_OURS}": ours}
    outcomes: dict[str, list[arena.Outcome]] = {name: [] for name in pruners}
    for seed in tqdm(range(n_seeds), desc="Searching", unit="seed", leave=False, disable=None):
        for name, pruner in pruners.items():
            task.begin(seed)
            study = optuna.create_study(
                direction=pool.direction,
                sampler=SurrogateSampler(task.model if task.has_models else None, seed=seed)
                if name.startswith(_OURS)
                else optuna.samplers.TPESampler(seed=seed),
                pruner=pruner,
                study_name=f"replay-{seed}",  # Hyperband draws its brackets from the name.
            )
            # Optuna warns of choices that cannot be stored, but replay stores nothing.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                outcomes[name].append(arena.run_search(task, study, use_gate=not args.no_gate))
    means = {
        name: arena.Outcome(*(np.mean(field, axis=0) for field in zip(*found, strict=True)))
        for name, found in outcomes.items()
    }
    progress = {name: np.array(mean.progress) for name, mean in means.items()}
    contenders = {
        name: {
            "value": mean.value,
            "gain": mean.best - means["TPE, median"].best,
            "steps": mean.cost * pool.n_steps,
            "speed_up": arena.speed_up(progress[name], [progress[peer] for peer in peers]),
        }
        for name, mean in means.items()
    }
    n_trials = min(arena.N_TRIALS, task.max_trials)
    return {"n_trials": n_trials, "seeds": n_seeds, "contenders": contenders}


def _condition(text: str) -> tuple[str, str]:
    column, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected COLUMN=VALUE, but got {text!r}")
    return column.strip(), value.strip()


def _check_plot(path: Path) -> None:
    """Done first, so that a plot that cannot be saved is known before the wait."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, but got {str(path)!r}.")
    if not path.parent.is_dir():
        raise ValueError(f"--plot names the folder {str(path.parent)!r}, which does not exist.")


def _save_plot(
    path: Path, pool: Pool, searches: Mapping[str, Sequence[Search]], budget: int, top: float
) -> None:
    from matplotlib.figure import Figure

    from nas_surrogate.replay.plot import plot_best_against_cost

    figure, image = Figure(figsize=(7, 4.2), layout="constrained"), io.BytesIO()
    plot_best_against_cost(figure.subplots(), pool, searches, max_steps=budget, top=top)
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=150)
    write_atomically(path, image.getvalue())


def _read_pool(args: argparse.Namespace) -> Pool:
    from nas_surrogate.logs.layouts import ColumnChoice
    from nas_surrogate.replay.from_table import read_pool

    named = {name: getattr(args, name) for name in ("run", "step", "value", "seconds", "params")}
    columns = ColumnChoice(**named, where=dict(args.where or ()))
    return read_pool(args.source, study=args.study, direction=args.direction, columns=columns)


def _cautions(pool: Pool, top: float) -> list[str]:
    cautions = []
    if (n_winners := int((pool.scores >= pool.winning_score(top)).sum())) < _MIN_WINNERS:
        cautions.append(
            f"Caution: only {n_winners} of these runs count as winners, so the costs hinge on how "
            "each pruner treats those few, and ours can learn them by heart. Record more runs, "
            "raise --top, or go by the last column."
        )
    longest = max((run.steps for run in pool.runs), key=len)
    if n_others := sum(tuple(r.steps) != tuple(longest[: len(r.steps)]) for r in pool.runs):
        cautions.append(
            f"Caution: {n_others} runs report at other steps than the longest. Replay compares "
            "first reports with first reports, and so on, whatever their steps."
        )
    return cautions


def _summarise(
    pool: Pool, searches: Sequence[Search], units: Sequence[Unit], budget: int
) -> dict[str, Any]:
    import numpy as np

    from nas_surrogate.replay.summary import best_scores, costs, geometric_mean, winners_lost

    rejected, stopped = winners_lost(searches)
    return {
        **{unit: geometric_mean(costs(searches, unit))._asdict() for unit in units},
        "n_trials": geometric_mean([search.n_trials for search in searches]).value,
        "gave_up": np.mean([not search.is_reached for search in searches]),
        "winners_rejected": rejected,
        "winners_stopped": stopped,
        "best_within_budget": pool.sign * np.median(best_scores(searches, np.array([budget]))),
    }


def _saving(searches: Mapping[str, Sequence[Search]], unit: Unit) -> dict[str, Any]:
    from nas_surrogate.replay.summary import against_best_peer

    peers = {name: results for name, results in searches.items() if name != _OURS}
    peer, ratio = against_best_peer(searches[_OURS], peers, unit)
    return {"peer": peer, **ratio._asdict()}
