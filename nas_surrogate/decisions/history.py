"""Earlier searches: read from a user's sources, and kept in pickles and in refitted surrogates."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any

from nas_surrogate._internal.checks import is_number
from nas_surrogate.logs.trial import LoggedTrial, TrialLog
from nas_surrogate.names import effect_of
from nas_surrogate.surrogates.base import DIRECTION, GUESSED, KeptTrial, Surrogate

_STORED = "nas-surrogate history"
_PICKLED = ("state", "params", "distributions", "features", "curve", "results", "seconds")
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
    return tuple(_log(*search) for search in history[_STORED])


def stored_history(logs: Sequence[TrialLog]) -> dict[str, Any] | None:
    """What is learned from earlier searches as plain values, so that a pickle needs no source."""
    stored = []
    for log in logs:
        trained = [t for t in log.trials if t.is_feasible and (t.curve or t.results)]
        trials = [{field: copy(getattr(t, field)) for field in _PICKLED} for t in trained]
        # A text that never varies teaches nothing, and may be a secret.
        for name, text in trained[0].params.items() if trained else ():
            is_unused = isinstance(text, str) and not effect_of(name)
            if is_unused and all(t.params.get(name) == text for t in trained):
                for trial in trials:
                    del trial["params"][name]
                    trial["distributions"].pop(name, None)
        stored += [(log.name, dict(log.objectives), trials)] if trials else []
    return {_STORED: stored} if stored else None


def for_surrogate(trials: Sequence[LoggedTrial]) -> list[KeptTrial]:
    """Trials as a surrogate's file holds them: in JSON's values, and with long curves thinned."""
    stride = math.ceil(max((len(trial.curve) for trial in trials), default=0) / _MAX_REPORTS) or 1
    curves = ([_finite(x) for _, x in sorted(trial.curve.items())] for trial in trials)
    return [
        KeptTrial(
            params={name: x for name, x in trial.params.items() if _is_plain(x)},
            features={name: x for name, x in trial.features.items() if name in _PRIOR_FEATURES},
            curve=curve[stride - 1 :: stride] or curve[-1:],
            result=_finite(next(iter(trial.results.values()), math.nan)),
        )
        for trial, curve in zip(trials, curves, strict=True)
    ]


def history_in(surrogate: Surrogate) -> list[TrialLog]:
    """The searches that a refit kept with its formula."""
    card = surrogate.card
    direction = None if card.provenance.get(DIRECTION) == GUESSED else card.direction

    def fields(kept: KeptTrial) -> dict[str, Any]:
        return {
            "state": "pruned" if kept["result"] is None else "complete",
            "params": kept["params"],
            "features": kept["features"],
            "curve": {step: math.nan if x is None else x for step, x in enumerate(kept["curve"])},
            "results": {} if kept["result"] is None else {card.target: kept["result"]},
        }

    searches = surrogate._searches.items()
    return [_log(name, {card.target: direction}, map(fields, kept)) for name, kept in searches]


def _log(name: str, objectives: Any, stored: Iterable[Mapping[str, Any]]) -> TrialLog:
    trials = [LoggedTrial(**{"name": str(i), **fields}) for i, fields in enumerate(stored)]
    return TrialLog(name=name, objectives=objectives, trials=trials)


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | bool) or is_number(value)
