"""Our pruner as benchmarks run it: with a prior that has not seen the pool, or a part removed."""

from __future__ import annotations

import dataclasses
import math
from functools import cache
from pathlib import Path

from benchmarks.search.starting_rule import StartingPruner
from nas_surrogate import catalog
from nas_surrogate.optuna import SurrogatePruner
from nas_surrogate.surrogates.base import Surrogate

FOLDS = Path("build/priors")

# Each part that can be left out, and the constants that do so.
WITHOUT: dict[str, dict[str, float]] = {
    "no-learned-parameters": {"learns_parameters": False},
    "no-reweighing": {"learns_weights": False},
    "no-slow-start-terms": {"per_late_gain": 0, "per_reach": 0, "per_recent_gain": 0},
    "no-patience": {"n_finished_before_patience": math.inf},
    "no-audits": {"gate_audit_share": 0, "stop_audit_share": 0},
}
FINISH_BY = {"finish_by=1": 1, "finish_by=30": 30}
ABLATIONS = ["no-gate", "no-stopping", "no-prior", "no-formula", *WITHOUT, *FINISH_BY]
ABLATIONS += ["starting-rule"]


class _GateOnly(SurrogatePruner):
    def prune(self, study: object, trial: object) -> bool:
        return False


@cache
def _prior(pool: str, is_flipped: bool) -> Surrogate:
    group, dataset = pool.split("/")
    path = FOLDS / f"{dataset}.json"
    if group.startswith("lemur") and not path.exists():
        raise SystemExit(
            f"{path} is missing. Run: python -m benchmarks.surrogates.fit_lemur_prior DATA"
        )
    prior = catalog.load(path if group.startswith("lemur") else "lemur-prior")
    if is_flipped:
        prior.card = dataclasses.replace(prior.card, direction="minimize")
    return prior


def make_ours(variant: str, pool: str, n_steps: int, seed: int) -> SurrogatePruner:
    """``variant`` is "default", "strict" (a cap of 0.95), "flipped" or one of ``ABLATIONS``."""
    kind = {"no-stopping": _GateOnly, "starting-rule": StartingPruner}.get(variant, SurrogatePruner)
    pruner = kind(
        _prior(pool, variant == "flipped"),
        max_steps=n_steps,
        max_reject_rate=0.95 if variant == "strict" else 0.7,
        seed=seed,
        finish_by=FINISH_BY.get(variant),
    )
    settings = pruner._settings
    pruner._settings = dataclasses.replace(
        settings,
        surrogates=settings.surrogates[: {"no-prior": 0, "no-formula": 1}.get(variant)],
        rule=dataclasses.replace(settings.rule, **WITHOUT.get(variant, {})),
    )
    return pruner
