"""Updating a dataset's surrogate from the user's own trials."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from nas_surrogate._internal.columns import Floats, Rows
from nas_surrogate.dataset.columns import INPUTS
from nas_surrogate.dataset.correction import Correction, KernelAxis, fit_correction
from nas_surrogate.dataset.offset import COMPUTED
from nas_surrogate.dataset.surrogate import DatasetSurrogate
from nas_surrogate.refitting.observations import EPOCH, RefitRows
from nas_surrogate.surrogates.base import Card, Surrogate

_MIN_TRIALS = 2
_MAX_ROWS = 400
_N_FOLDS = 5
# The width of the shipped intervals counts for as much as this many trials.
_PRIOR_TRIALS = 5
# For each of Stage 2's own columns: whether its log is taken, and how far an error carries.
_LENGTHS = {
    "height_above_chance": (False, 0.7),
    "rate": (True, 2.5),
    "epoch": (True, 3.0),
    "batch": (True, 4.0),
    "nn_total_params": (True, 5.0),
    "true_macs": (True, 5.0),
    "leaf_layers": (True, 2.0),
    "dropout": (False, 1.5),
    "momentum": (False, 2.5),
    "adaptive": (False, 2.0),
}
_OWN_LENGTH_IN_SDS = 5.0
_LOG_SCALE_RATIO = 10.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Update:
    """An updated surrogate, and the evidence for it.

    Attributes:
        surrogate: Its card's scores hold ``mse_before`` and ``mse_after``, for accuracies from 0
            to 1.
        summary: What was learned, in plain sentences. ``str()`` joins them.
        actual: The accuracies that were used, from 0 to 1.
        before: What the shipped predictor says of them.
        after: What an update that had not seen their trial says.
    """

    surrogate: DatasetSurrogate
    summary: Sequence[str]
    observations: RefitRows = field(repr=False)
    actual: Floats = field(repr=False)
    before: Floats = field(repr=False)
    after: Floats = field(repr=False)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page."""
        from nas_surrogate.refitting.reports import write_update_report  # It imports matplotlib.

        write_update_report(self, path)

    def __str__(self) -> str:
        return "\n".join(self.summary)


def update(base: Surrogate, observations: RefitRows) -> Update:
    """Correct a dataset's surrogate by real trials on that dataset.

    A few trials shift and stretch it. More teach it where it is wrong, also by parameters that it
    did not know. A correction that ``base`` already has is replaced, so no trial counts twice.

    Raises:
        ValueError: If ``base`` is another kind of surrogate, or the observations are not the
            accuracies of two or more trials on one dataset.
    """
    if not isinstance(base, DatasetSurrogate):
        raise ValueError(
            f"Only a surrogate from dataset_surrogate can be updated, but {base.card.name!r} is of "
            f"the kind {base.kind!r}. Leave out base to fit a new formula."
        )
    full_marks = _check(observations)
    rows = observations.take(_thinned(observations))
    actual = rows.target / full_marks
    aliases, unknown = dict(rows.aliases), np.full(len(rows), np.nan)
    known = {k: rows.context.get(k, rows.context.get(aliases.get(k, k), unknown)) for k in INPUTS}
    taken = {*INPUTS, *COMPUTED, *aliases.values(), rows.epoch_name}
    own = [name for name in rows.inputs if name not in taken]
    columns = base.uncorrected(known) | {name: rows.inputs[name] for name in own}
    before, axes = columns["accuracy"], _axes(columns, own, rows.fills)

    def fit(chosen: Rows) -> Correction:
        some = {name: values[chosen] for name, values in columns.items()}
        residuals = (actual - before)[chosen]
        return fit_correction(some, residuals, rows.run[chosen], axes, base.dataset.widening)

    trial = np.unique(rows.run, return_inverse=True)[1]
    after = before.copy()
    for fold in np.unique(trial % _N_FOLDS):
        is_held_out = trial % _N_FOLDS == fold
        after[is_held_out] += fit(np.flatnonzero(~is_held_out))(columns)[is_held_out]
    after = after.clip(0, 1)

    n_trials = int(trial.max()) + 1
    needed = float(np.quantile(np.abs(actual - after) / columns["spread"], 0.9))
    squares = _PRIOR_TRIALS * base.dataset.offset_widening**2 + n_trials * needed**2
    correction = dataclasses.replace(
        fit(np.arange(len(rows))),
        widening=(squares / (_PRIOR_TRIALS + n_trials)) ** 0.5,
        aliases=aliases,
        full_marks=full_marks,
    )
    scores = {
        "mse_before": float(np.mean((actual - before) ** 2)),
        "mse_after": float(np.mean((actual - after) ** 2)),
        "n_trials": n_trials,
    }
    return Update(
        surrogate=base.corrected(correction, _card(base.card, observations, scores, full_marks)),
        summary=_summary(base, observations, scores, actual - before, own),
        observations=observations,
        actual=actual,
        before=before,
        after=after,
    )


def _check(rows: RefitRows) -> float:
    """The accuracy of a run with no mistake: 1 or 100."""
    low, high = rows.target.min(), rows.target.max()
    if rows.direction != "maximize" or rows.is_latency or low < 0 or high > 100:
        raise ValueError(
            f"A dataset's surrogate predicts an accuracy, but {rows.target_name!r} is to "
            f"{rows.direction} and runs from {low:g} to {high:g}. Name the accuracy as the "
            "target, or leave out base to fit a new formula."
        )
    if rows.group is not None and len(groups := set(rows.group)) > 1:
        raise ValueError(
            f"A dataset's surrogate is for one dataset, but {rows.group_name!r} has {len(groups)} "
            "values. Give the trials of the described dataset alone."
        )
    if (n_trials := len(set(rows.run))) < _MIN_TRIALS:
        raise ValueError(
            f"An update needs {_MIN_TRIALS} or more different trials, but got {n_trials}. "
            "About five make a difference."
        )
    return 100.0 if high > 1 else 1.0


def _thinned(rows: RefitRows) -> Rows:
    """At most ``_MAX_ROWS``: each trial's last report, then as many others as there is room for."""
    rng = np.random.default_rng(0)
    epoch = rows.is_final if rows.epoch is None else np.nan_to_num(rows.epoch)
    order = np.lexsort((epoch, rows.run))
    is_last = np.diff(rows.run[order], append=rows.run.max() + 1) != 0
    ranked = np.r_[rng.permutation(order[is_last]), rng.permutation(order[~is_last])]
    return np.sort(ranked[:_MAX_ROWS])


def _axes(
    columns: Mapping[str, Floats], own: Sequence[str], fills: Mapping[str, float]
) -> list[KernelAxis]:
    axes = []
    for name in (*_LENGTHS, *own):
        values = columns[name][np.isfinite(columns[name])]
        if not len(values):
            continue
        is_log, length = _LENGTHS.get(name, (values.max() > _LOG_SCALE_RATIO * values.min(), 0.0))
        is_log = bool(is_log and values.min() > 0)
        values = np.log(values) if is_log else values
        # The more parameters there are, the less each is likely to matter.
        length = length or _OWN_LENGTH_IN_SDS * float(values.std()) * max(1, len(own) / 4) ** 0.5
        centre = values.mean()
        if name in own and name in fills:  # Where it is absent, it must be where it was fitted.
            centre = np.log(fills[name]) if is_log else fills[name]
        axes.append(KernelAxis(name, is_log, float(centre), length or 1.0))
    return axes


def _card(card: Card, rows: RefitRows, scores: Mapping[str, float], full_marks: float) -> Card:
    ranges = dict(card.ranges)
    for name, (low, high) in card.ranges.items():
        seen = rows.context.get(name, np.empty(0))
        seen = seen[np.isfinite(seen)]
        ranges[name] = (seen.min(initial=low), seen.max(initial=high))
    return dataclasses.replace(
        card,
        target=rows.target_name,
        units=f"{'share' if full_marks == 1 else 'percent'} of held-out images",
        ranges=ranges,
        scores={**card.scores, **scores},
        provenance={**card.provenance, "updated_from": "; ".join(rows.sources) or "a table"},
    )


def _summary(
    base: DatasetSurrogate,
    rows: RefitRows,
    scores: Mapping[str, float],
    residuals: Floats,
    own: Sequence[str],
) -> list[str]:
    before, after, shift = scores["mse_before"], scores["mse_after"], 100 * residuals.mean()
    summary = [
        f"Updated {base.card.name} from {scores['n_trials']:,} trials, which were on average "
        f"{abs(shift):.1f} points {'above' if shift > 0 else 'below'} its prediction.",
        f"On trials that it had not seen, its error (RMSE) went from {100 * before**0.5:.1f} to "
        f"{100 * after**0.5:.1f} points of accuracy (MSE {before:.4f} to {after:.4f}).",
    ]
    if after >= before:
        summary.append("That is no gain, so the original is as good until there are more trials.")
    if own:
        summary.append(f"It now also reads {', '.join(own)}.")
    if reserved := [name for name in rows.inputs if name in COMPUTED]:
        summary.append(f"It has its own {', '.join(reserved)}. Rename yours for it to be read.")
    if EPOCH not in rows.context and EPOCH not in rows.aliases:
        summary.append("The trials give no epoch, so they were taken to be of the usual length.")
    if base.is_updated:
        summary.append("The earlier update was replaced: only these trials count.")
    return summary
