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
# What a pickle holds of a trial, beyond the ``KeptTrial`` of a surrogate's file and its steps.
_FURTHER = ("state", "distributions", "results", "seconds")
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
    return tuple(_restored(*search) for search in history[_STORED])


def stored_history(logs: Sequence[TrialLog]) -> dict[str, Any] | None:
    """What is learned from earlier searches as plain values, so that a pickle needs no source."""
    stored = []
    for log in logs:
        trained = [t for t in log.trials if t.is_feasible and (t.curve or t.results)]
        trials = [
            {**_kept(t), "steps": sorted(t.curve), **{f: copy(getattr(t, f)) for f in _FURTHER}}
            for t in trained
        ]
        # A text that never varies teaches nothing, and may be a secret.
        for name, text in trained[0].params.items() if trained else ():
            is_unused = isinstance(text, str) and not effect_of(name)
            if is_unused and all(t.params.get(name) == text for t in trained):
                for trial in trials:
                    del trial["params"][name]
                    trial["distributions"].pop(name, None)
        stored += [(log.name, dict(log.objectives), trials)] if trials else []
    return {_STORED: stored} if stored else None


def for_surrogate(trials: Iterable[LoggedTrial]) -> list[KeptTrial]:
    """Trials as a surrogate's file holds them: in JSON's values, and with long curves thinned."""
    kept = [*map(_kept, trials)]
    stride = math.ceil(max((len(trial["curve"]) for trial in kept), default=0) / _MAX_REPORTS) or 1
    for trial in kept:
        trial["curve"] = trial["curve"][stride - 1 :: stride] or trial["curve"][-1:]
        trial["params"] = {name: x for name, x in trial["params"].items() if _is_plain(x)}
        trial["features"] = {n: x for n, x in trial["features"].items() if n in _PRIOR_FEATURES}
    return kept


def history_in(surrogate: Surrogate) -> list[TrialLog]:
    """The searches that a refit kept with its formula."""
    card = surrogate.card
    objectives = {
        card.target: None if card.provenance.get(DIRECTION) == GUESSED else card.direction
    }
    return [_restored(name, objectives, trials) for name, trials in surrogate._searches.items()]


def _kept(trial: LoggedTrial) -> KeptTrial:
    values = [
        *(x for _, x in sorted(trial.curve.items())),
        next(iter(trial.results.values()), None),
    ]
    *curve, result = (float(x) if x is not None and math.isfinite(x) else None for x in values)
    return KeptTrial(
        params={**trial.params}, features={**trial.features}, curve=curve, result=result
    )


def _restored(name: str, objectives: Any, stored: Iterable[Mapping[str, Any]]) -> TrialLog:
    trials: list[LoggedTrial] = []
    for one in map(dict, stored):
        if "result" in one:  # In a pickle of release 0.1, the fields are a LoggedTrial's already.
            result, values = one.pop("result"), one["curve"]
            steps = one.pop("steps", range(len(values)))
            one["curve"] = {
                s: math.nan if x is None else x for s, x in zip(steps, values, strict=True)
            }
            one.setdefault("state", "pruned" if result is None else "complete")
            one.setdefault("results", {} if result is None else dict.fromkeys(objectives, result))
        trials.append(LoggedTrial(**{"name": str(len(trials)), **one}))
    return TrialLog(name=name, objectives=objectives, trials=trials)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | bool) or is_number(value)
