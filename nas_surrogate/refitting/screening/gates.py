"""Which inputs are kept: significant, strong enough, and alike from group to group."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from scipy import stats

from nas_surrogate.refitting.screening.pooling import Estimate, pool
from nas_surrogate.refitting.screening.results import FALSE_DISCOVERY_RATE, Cell, Pooled

_THRESHOLD = 0.20
_THRESHOLD_ACROSS_GROUPS = 0.15
_MAX_I_SQUARED = 0.5


def judge(names: Iterable[str], cells: Sequence[Cell]) -> tuple[dict[str, Pooled], list[str]]:
    """Each input's verdict, the strongest first, and a note if a gate was skipped."""
    by_input: dict[str, list[Cell]] = {name: [] for name in names}
    for cell in cells:
        by_input[cell.input].append(cell)
    estimates = {name: pool(own) for name, own in by_input.items()}
    tested = [name for name, own in by_input.items() if own]
    p_values = stats.false_discovery_control([estimates[name].p for name in tested])
    corrected = dict(zip(tested, p_values.tolist(), strict=True))
    across_groups = len({cell.group for cell in cells}) > 1

    pooled = {}
    # Rounded, so that multiples of one column keep the user's order on every machine.
    for name in sorted(estimates, key=lambda name: -round(estimates[name].dcor, 9)):
        estimate, p = estimates[name], corrected.get(name, 1.0)
        if not by_input[name]:
            is_kept, reason = False, "no cell in which it and the target vary"
        elif p > FALSE_DISCOVERY_RATE:
            is_kept, reason = False, "no more dependence than chance gives"
        elif across_groups:
            is_kept, reason = _strong_across_groups(estimate, by_input[name])
        else:
            is_kept, reason = _strong_at_some_epoch(by_input[name])
        pooled[name] = Pooled(
            dcor=estimate.dcor,
            mic=estimate.mic,
            spearman=estimate.spearman,
            i_squared=estimate.i_squared,
            corrected_p=p,
            is_kept=is_kept,
            reason=reason,
        )
    return _heterogeneity_gate(pooled)


def _strong_at_some_epoch(cells: Sequence[Cell]) -> tuple[bool, str]:
    # In a small cell, chance alone takes either measure over the threshold.
    for cell in reversed(cells):
        where = "" if cell.epoch is None or len(cells) == 1 else f" at epoch {cell.epoch:g}"
        is_real = cell.dcor.is_significant or cell.spearman.is_significant
        if cell.dcor.value > _THRESHOLD and is_real:
            return True, f"dCor above {_THRESHOLD:.2f}{where}"
        if cell.mic.value > _THRESHOLD and cell.mic.is_significant:
            return True, f"MIC above {_THRESHOLD:.2f}{where}"
    return False, f"weak: no significant dCor or MIC above {_THRESHOLD:.2f}"


def _strong_across_groups(estimate: Estimate, cells: Sequence[Cell]) -> tuple[bool, str]:
    threshold = _THRESHOLD_ACROSS_GROUPS
    if estimate.dcor > threshold:
        return True, f"pooled dCor above {threshold}"
    if estimate.mic > threshold and any(cell.mic.is_significant for cell in cells):
        return True, f"pooled MIC above {threshold}"
    return False, f"weak: no significant pooled dCor or MIC above {threshold}"


def _heterogeneity_gate(pooled: dict[str, Pooled]) -> tuple[dict[str, Pooled], list[str]]:
    # An input that varies in one group only has NaN, and is counted on neither side.
    strong = {name: item.i_squared for name, item in pooled.items() if item.is_kept}
    unlike = [name for name, i_squared in strong.items() if i_squared >= _MAX_I_SQUARED]
    n_alike = sum(i_squared < _MAX_I_SQUARED for i_squared in strong.values())
    if unlike and n_alike < 2:
        return pooled, [
            f"The heterogeneity gate was skipped, as fewer than two inputs had I² under "
            f"{_MAX_I_SQUARED:.0%}: how much the inputs matter differs from group to group."
        ]
    reason = f"differs between groups: I² of {_MAX_I_SQUARED:.0%} or more"
    refused = {n: dataclasses.replace(pooled[n], is_kept=False, reason=reason) for n in unlike}
    return pooled | refused, []
