"""Earlier searches: read from a user's sources, and kept in pickles and in refitted surrogates."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

from nas_surrogate._internal.checks import is_number
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.surrogates.base import DIRECTION, GUESSED, StoredTrial, Surrogate

_STORED = "nas-surrogate history"
_KEPT = ("name", "state", "params", "distributions", "features", "curve", "results")
_PRIOR_FEATURES = ("nn_total_params", "true_macs", "norm_count")
_MAX_REPORTS = 50

_logger = logging.getLogger("nas_surrogate")


def read_history(history: Any) -> Sequence[TrialLog]:
    """The earlier searches that a user names, or that :func:`stored_history` gave."""
    if history is None or (isinstance(history, list | tuple) and not history):
        return ()
    if not (isinstance(history, dict) and _STORED in history):
        from nas_surrogate.logs.reading import cautions, read_logs  # It imports pandas: slow.

        history = stored_history(logs := read_logs(history))
        for log in logs:
            for caution in cautions(log):
                _logger.warning("In the history %r: %s", log.name, caution)
        if not history:
            _logger.warning("history holds no trial that trained, so the search starts without it.")
            return ()
    return tuple(
        TrialLog(name=name, objectives=objectives, trials=[LoggedTrial(**one) for one in trials])
        for name, objectives, trials in history[_STORED]
    )


def stored_history(logs: Sequence[TrialLog]) -> dict[str, Any] | None:
    """What is learned from earlier searches as plain values, so that a pickle needs no source."""
    stored = []
    for log in logs:
        trained = (t for t in log.trials if t.is_feasible and (t.curve or t.results))
        if trials := [{name: copy.copy(getattr(t, name)) for name in _KEPT} for t in trained]:
            stored.append((log.name, dict(log.objectives), trials))
    return {_STORED: stored} if stored else None


def for_surrogate(trials: Iterable[LoggedTrial]) -> list[StoredTrial]:
    """Trials as a surrogate's file holds them, with long curves thinned."""
    trials = list(trials)
    stride = math.ceil(max((len(trial.curve) for trial in trials), default=0) / _MAX_REPORTS) or 1
    stored = []
    for trial in trials:
        values = [trial.curve[step] for step in sorted(trial.curve)]
        kept = values[stride - 1 :: stride] or values[-1:]
        result = next(iter(trial.results.values()), math.nan)
        stored.append(
            StoredTrial(
                params={k: v for k, v in trial.params.items() if _is_plain(v)},
                features={k: trial.features[k] for k in _PRIOR_FEATURES if k in trial.features},
                curve=[value if math.isfinite(value) else None for value in kept],
                result=result if math.isfinite(result) else None,
            )
        )
    return stored


def history_in(surrogate: Surrogate) -> list[TrialLog]:
    """The searches that a refit kept with its formula."""
    card = surrogate.card
    direction = None if card.provenance.get(DIRECTION) == GUESSED else card.direction

    def restored(stored: StoredTrial) -> LoggedTrial:
        result = stored["result"]
        return LoggedTrial(
            name="",
            state="pruned" if result is None else "complete",
            params=stored["params"],
            features=stored["features"],
            curve={step: math.nan if v is None else v for step, v in enumerate(stored["curve"])},
            results={} if result is None else {card.target: result},
        )

    return [
        TrialLog(name=name, objectives={card.target: direction}, trials=[*map(restored, trials)])
        for name, trials in surrogate._searches.items()
    ]


def _is_plain(value: Any) -> bool:
    return (
        value is None
        or isinstance(value, str | bool)
        or (is_number(value) and math.isfinite(value))
    )
