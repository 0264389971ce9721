"""A pool from the trials of a search, whichever framework ran it."""

from __future__ import annotations

from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.names import Direction
from nas_surrogate.replay.pool import Pool, Run, infer_distributions


def pool_from_log(log: TrialLog, direction: Direction | None = None) -> Pool:
    """The trials that completed within their limits, and reported a curve.

    ``direction`` is needed if the log tells none.
    """
    if len(log.objectives) > 1:
        raise ValueError(
            f"Replay compares pruners, which need one objective, but {log.name} has "
            f"{len(log.objectives)}."
        )
    [(objective, recorded)] = log.objectives.items()
    direction = direction or recorded
    if direction is None:
        raise ValueError(
            f"{log.name} does not record whether more is better. "
            "Add --direction maximize or --direction minimize."
        )
    trials = [t for t in log.trials if t.state == "complete" and t.curve and t.is_feasible]
    runs = [_run(trial, objective) for trial in trials]
    notes = [f"{len(runs)} of {len(log.trials)} trials completed with a curve, and are replayed."]
    notes += [*log.notes, *(f"Caution: {warning}" for warning in log.warnings)]
    if log.is_direction_recorded and recorded not in (None, direction):
        notes.append(f"Caution: the direction is {direction}, as given, but the log {recorded}s.")
    if n_pruned := sum(trial.state == "pruned" and bool(trial.curve) for trial in log.trials):
        notes.append(
            f"{n_pruned} pruned trials are left out, as their ends are unknown. The rest survived "
            "that pruner, which biases the comparison: a search that stops no trial is fairer."
        )
    if any(run.features is None for run in runs):
        notes.append(
            "Some trials have no model features, so the prior has no say on them. gate() records "
            "features under any pruner, and report() does in NNI."
        )
    distributions = infer_distributions(runs)
    for name in distributions:
        first, *others = (t.distributions.get(name) for t in trials if name in t.params)
        # A range that was changed along the way no longer holds every trial.
        if first is not None and all(other == first for other in others):
            distributions[name] = first
    return Pool(
        name=log.name,
        direction=direction,
        runs=runs,
        distributions=distributions,
        notes=notes,
    )


def _run(trial: LoggedTrial, objective: str) -> Run:
    steps = sorted(trial.curve)
    # A log knows how long a trial took, but not when it made each report.
    seconds = trial.seconds
    return Run(
        params=trial.params,
        steps=steps,
        values=[trial.curve[step] for step in steps],
        result=trial.results.get(objective),
        features=trial.features or None,
        seconds=[seconds * (n + 1) / len(steps) for n in range(len(steps))] if seconds else None,
    )
