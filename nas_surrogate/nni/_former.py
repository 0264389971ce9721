"""Turns the pickled attributes of earlier releases' NNI classes into today's."""

from __future__ import annotations

import json
from typing import Any

from nas_surrogate.decisions.options import Options
from nas_surrogate.logs.nni_metrics import plain
from nas_surrogate.logs.record import Record


def upgraded(pickled: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a tuner, an assessor or a link. Today's pass through."""
    new = _from_first_release(pickled) if "_search" in pickled else dict(pickled)
    new |= {f"_{name.lstrip('_')}": value for name, value in new.pop("_checker", {}).items()}
    if "_options" in new:  # A gate's.
        new["_state"].update(options=new.pop("_options"), mode=new.pop("_mode"))
    return new


def _from_first_release(pickled: dict[str, Any]) -> dict[str, Any]:
    """Its pickles hold internal objects, of which only the attributes are still read."""
    new = dict(pickled)
    new["_state"] = _snapshot(new.pop("_search"), new.pop("_session", None))
    if checker := new.pop("_screen", None):
        new["_checker"] = {**vars(checker), "futile": [one.number for one in checker.futile]}
    if inner := new.get("_inner"):
        new["_inner"] = {**vars(inner), "_untaught": [one.number for one in inner._untaught]}
        del new["_inner"]["_search"]
        new["_build_model"] = new["_build"]
    if settings := new.pop("_settings", None):
        new["_options"] = _arguments(settings, is_gate=True)
    if models := new.get("_open"):  # In place, as the links of a chain share it.
        models.update({model: getattr(trial, "number", trial) for model, trial in models.items()})
    return new


def _snapshot(search: Any, session: Any) -> Any:
    snapshot = {
        "trials": [
            plain({**vars(entry), "record": None}) | {"record": _record(entry.record)}
            for entry in search.entries
        ],
        "proposals": {key: one.number for key, one in getattr(session, "proposals", {}).items()},
        "space": search.space,
        "mode": search.mode,
        "options": search._settings and _arguments(search._settings, is_gate=session is None),
        "sampling": "blind",
        "history": None,
    }
    return vars(search).setdefault("snapshot", snapshot)  # One for all its owners.


def _record(old: Any) -> Any:
    kept = ("gate", "violations", "is_verified", "features", "forecast")
    return json.loads(Record(**{name: getattr(old, name) for name in kept}).to_text())


def _arguments(settings: Any, *, is_gate: bool) -> dict[str, Any]:
    """With the mode that each class has by default."""
    return Options.from_first_release(settings).arguments() | ({"mode": "fast"} if is_gate else {})
