"""Turns the pickled attributes of the first release's NNI classes into today's snapshots.

Those pickles hold internal objects, of which only the attributes are still read.
"""

from __future__ import annotations

import json
from typing import Any

from nas_surrogate.logs.nni_metrics import plain

_OPTIONS = ("max_steps", "max_reject_rate", "seed", "finish_by", "columns")


def upgraded(pickled: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a tuner, an assessor or a link. Today's pass through."""
    if "_search" not in pickled:
        return pickled
    new = dict(pickled)
    new["_state"] = _snapshot(new.pop("_search"), new.pop("_session", None))
    if checker := new.pop("_screen", None):
        new["_checker"] = {**vars(checker), "futile": _numbers(checker.futile)}
    if inner := new.get("_inner"):
        new["_inner"] = {**vars(inner), "_untaught": _numbers(inner._untaught)}
        del new["_inner"]["_search"]
        new["_build_model"] = new["_build"]
    if settings := new.pop("_settings", None):
        new["_core"] = _options(settings, new.pop("_mode"))
    if models := new.get("_open"):  # In place, as the links of a chain share it.
        models.update({model: getattr(trial, "number", trial) for model, trial in models.items()})
    return new


def _snapshot(search: Any, session: Any) -> Any:
    snapshot = {
        "trials": [
            plain({**vars(entry), "record": None}) | {"record": json.loads(entry.record.to_text())}
            for entry in search.entries
        ],
        "space": search.space,
        "mode": search.mode,
        "is_resumed": search.is_resumed,
        "store": search._ledger,
        "options": search._settings and _options(search._settings, search.mode),
    }
    if session is not None:
        snapshot.update(
            proposals={key: entry.number for key, entry in session.proposals.items()},
            trial_ids={key: entry.number for key, entry in session._trials.items()},
            interrupted=_numbers(session._interrupted),
            roles=session._roles,
            database=session._database,
        )
    return vars(search).setdefault("snapshot", snapshot)  # One for all its owners.


def _options(settings: Any, mode: str) -> dict[str, Any]:
    # A refitted formula shared the belief with the built-in prior, in either order.
    believed = settings.surrogates[: len(settings.shares)]
    surrogate = min(believed, key=lambda one: one.card.name == "lemur-prior")
    options = {name: getattr(settings, name) for name in _OPTIONS}
    return {"optimize_mode": mode, "surrogate": surrogate, **options}


def _numbers(entries: list[Any]) -> list[int]:
    return [entry.number for entry in entries]
