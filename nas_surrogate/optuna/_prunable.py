"""Reports and pruning in a study with several objectives, where Optuna has neither."""

from __future__ import annotations

import json
import warnings
from typing import TypeVar

from optuna import Trial
from optuna.pruners import NopPruner
from optuna.trial import BaseTrial

from nas_surrogate.logs.record import CURVE_KEY, read_curve
from nas_surrogate.optuna import _compat
from nas_surrogate.optuna._study import StudySearch

_T = TypeVar("_T", bound=BaseTrial)


class _PrunableTrial(Trial):
    """Keeps its reports in an attribute: with several objectives, TPE fails on Optuna's own."""

    def report(self, value: float, step: int) -> None:
        try:
            value, step = float(value), int(step)
        except (TypeError, ValueError):
            raise TypeError(
                f"report takes one number, for the first objective, and a step, but got {value!r} "
                f"and {step!r}."
            ) from None
        if step < 0:
            raise ValueError(f"step cannot be negative, but got {step}.")
        if step in (curve := read_curve(self.user_attrs)):
            warnings.warn(f"Step {step} is already reported, so this is ignored.", stacklevel=2)
        else:
            self.set_user_attr(CURVE_KEY, json.dumps({**curve, step: value}))

    def should_prune(self) -> bool:
        search = StudySearch.of(self.study)
        if (pruner := search.pruner) is not None:
            return pruner.prune(self.study, _compat.latest_copy(self))
        if not isinstance(self.study.pruner, NopPruner):
            search.notices.once(
                "prunable",
                f"{type(self.study.pruner).__name__} cannot prune with several objectives, so no "
                "trial is stopped. Give the study pruner=SurrogatePruner().",
            )
        return False


def prunable(trial: _T) -> _T:
    """The same trial, whose ``report`` and ``should_prune`` also work with several objectives.

    Reports are of the first objective, and are kept in the study's storage. With one objective it
    changes nothing. :func:`gate` and the usual pruning callbacks take it.

    Example:
        >>> import optuna
        >>> from nas_surrogate.optuna import SurrogatePruner
        >>> study = optuna.create_study(directions=["maximize"] * 2, pruner=SurrogatePruner())
        >>> trial = prunable(study.ask())
        >>> trial.report(0.5, step=0)
        >>> trial.should_prune()
        False
    """
    if not isinstance(trial, BaseTrial):
        raise TypeError(f"prunable needs the objective's trial, but got a {type(trial).__name__}.")
    live: BaseTrial = trial
    if type(live) is Trial and len(live.study.directions) > 1:
        if CURVE_KEY in live.user_attrs and _compat.was_queued(_compat.stored_copy(live)):
            live.set_user_attr(CURVE_KEY, "{}")
        live.__class__ = _PrunableTrial
    return trial
