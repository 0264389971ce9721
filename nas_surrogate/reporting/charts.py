"""The pictures of a search's report."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from nas_surrogate._internal.columns import Floats
from nas_surrogate._internal.page import COLOURS, GREY, Chart, duration, quantity
from nas_surrogate.logs.trial import LoggedTrial
from nas_surrogate.reporting.answers import PROMISING, Candidate, count
from nas_surrogate.reporting.forecasts import evenly
from nas_surrogate.reporting.leaders import JudgedSearch, TradeOff
from nas_surrogate.reporting.savings import CUT_SHORT, dry_stop, fate_of

_BLUE, _ORANGE, _GREEN, _PINK, *_ = COLOURS
# More points than this are drawn as one image, so that a page's size does not grow with a search.
_MAX_VECTOR_POINTS = 2500
_MAX_POINTS_OF_CURVES = 300_000
_MAX_LABEL = 40
_STOPPED, _OVER = "stopped, at its last report", "over a limit"


def trade_off_chart(
    search: JudgedSearch, trade_off: TradeOff, candidates: Sequence[Candidate]
) -> Chart | None:
    """The score against one cost, with the front, the limit and the trials that were cut short."""
    if not (points := search.points(trade_off.against)):
        return None
    main, limit = search.main, trade_off.limit
    real = {one.trial.number for one in search.ranked}
    # Last reports belong in the picture only if they are what a trial returns.
    is_alike = all(_last(t) == t.results[main] for t in search.leaders if t.curve)
    stopped = {t.name: _last(t) for t in search.trials if fate_of(t) == "stopped" and is_alike}
    scores = stopped | {t.name: t.results[main] for t in search.trials if t.number in real}
    cost_of = {point.trial.name: point.cost for point in points}
    colours = {_STOPPED: GREY, _OVER: _ORANGE, "finished": _BLUE}
    groups: dict[str, list[tuple[float, float]]] = {kind: [] for kind in colours}
    untrained: dict[str, list[float]] = {GREY: [], _ORANGE: []}
    for trial, cost, _ in points:
        is_over = not trial.is_feasible or (limit is not None and cost > limit)
        if math.isfinite(scores.get(trial.name, math.nan)):
            kind = _OVER if is_over else _STOPPED if trial.name in stopped else "finished"
            groups[kind].append((cost, scores[trial.name]))
        elif not trial.curve and fate_of(trial) in CUT_SHORT:
            untrained[_ORANGE if is_over else GREY].append(cost)
    unplaced = [score for name, score in stopped.items() if name not in cost_of]
    front = sorted((cost_of[one.trial], one.results[main]) for one in trade_off.front)
    winner = search.front[0].name if search.front else ""
    bets = [c for c in candidates if c.forecast and c.chance >= PROMISING and c.trial in cost_of]
    costs = np.array([*cost_of.values()] + [limit] * (limit is not None))
    n_predicted = sum(point.is_predicted for point in points)
    how = "predicted" if n_predicted == len(points) else "partly predicted" * bool(n_predicted)

    def draw(axes: Axes) -> None:
        unit = f" ({detail})" if (detail := ", ".join(filter(None, [trade_off.unit, how]))) else ""
        axes.set(xlabel=_short(trade_off.label) + unit, ylabel=_score_label(search))
        axes.set_xscale("log" if 0 < 8 * costs.min() < costs.max() else "linear")
        if axes.get_xscale() == "linear":
            axes.xaxis.set_major_locator(MaxNLocator(5))
            axes.xaxis.set_major_formatter(lambda value, _: quantity(value))
        for kind, own in groups.items():
            _dots(axes, own, colours[kind], is_faint=kind == _STOPPED)
        for colour, own_costs in untrained.items():
            _ticks(axes, own_costs, colour, is_at_foot=True)
        _ticks(axes, unplaced, GREY, is_at_foot=False)
        if limit is not None:
            axes.axvline(limit, color=_ORANGE, linestyle="--", linewidth=1.4, gid="limit")
        if front:
            where = "steps-pre" if search.signs.get(trade_off.against) == 1 else "steps-post"
            axes.plot(*np.transpose(front), drawstyle=where, color=_GREEN, lw=1.8, gid="front")
            _dots(axes, front, _GREEN)
        if winner in cost_of:
            ring = {"color": GREY, "fillstyle": "none", "markersize": 13, "mew": 1.6, "gid": "best"}
            axes.plot(cost_of[winner], scores[winner], "o", **ring)  # type: ignore[arg-type]
        needed = [score for _, score in front]
        for one in bets:
            needed += _forecast_bar(axes, cost_of[one.trial], one, _PINK)
        _frame(axes, search, [s for own in groups.values() for _, s in own] + needed, needed)

    legend = {"best": "ring", "front": _GREEN} if front else {}
    legend |= {kind: colours[kind] for kind in reversed(groups) if groups[kind]}
    legend |= {"forecast of a likely loss": _PINK} if bets else {}
    legend |= {} if limit is None else {"limit": f"dashes {_ORANGE}"}
    ticks = {
        "at the foot: never trained": untrained[GREY],
        "in orange: over a limit, and never trained": untrained[_ORANGE],
        f"at the left: stopped, with {trade_off.noun} unknown": unplaced,
    }
    caption = " ".join(f"Ticks {what} ({len(own):,})." for what, own in ticks.items() if own)
    title = " ".join(filter(None, [search.title(main), "against", how, trade_off.noun]))
    return Chart(title, draw, legend, caption)


def curves_chart(search: JudgedSearch, unit: str, *, as_if_not_dry: bool = False) -> Chart | None:
    """Every curve, to where it stopped or to where a dry run would have stopped it."""
    trials = [_cut_short(trial) if as_if_not_dry else trial for trial in search.trials]
    trials = [trial for trial in trials if trial.curve]
    n_points = max(_MAX_POINTS_OF_CURVES // max(len(trials), 1), 2)
    lines = {trial.number: _line(trial, min(n_points, 200)) for trial in trials}
    if not any(map(len, lines.values())):
        return None
    colours = {"stopped": GREY, "failed": _PINK, "running": _ORANGE, "finished": _BLUE}
    groups = {fate: [lines[t.number] for t in trials if fate_of(t) == fate] for fate in colours}
    groups = {fate: kept for fate, own in groups.items() if (kept := [c for c in own if len(c)])}
    best = lines.get(search.front[0].number) if search.front else None
    is_large = sum(map(len, lines.values())) > _MAX_VECTOR_POINTS

    def draw(axes: Axes) -> None:
        _label_time(axes, unit)
        ends = []
        for fate, own in groups.items():
            alpha = min(max(3 / math.sqrt(len(own)), 0.05), 0.8)
            style = {"color": colours[fate], "alpha": alpha, "rasterized": is_large}
            axes.add_collection(LineCollection(own, linewidths=1, **style))  # type: ignore[arg-type]
            ends.append(np.array([line[-1] for line in own]))
            _dots(axes, ends[-1], colours[fate], is_faint=True)
        if best is not None and len(best):
            axes.plot(*best.T, color=_GREEN, linewidth=2.6, marker="o", markevery=[-1])
        axes.autoscale_view()
        # With no result yet, the curves are short, and their starts are most of what there is.
        starts = [line[0, 1] for own in groups.values() for line in own]
        needed = [float(np.median(starts))] if best is None else best[-1:, 1]
        _frame(axes, search, np.vstack(ends)[:, 1], needed, usual=0.1)

    legend = {"best": _GREEN} if best is not None else {}
    legend |= {fate: colours[fate] for fate in reversed(groups)}
    caption = f"{count(len(trials), 'curve')}, each with a dot where it ends."
    title = "The curves as they would have been" if as_if_not_dry else "Learning curves"
    return Chart(title, draw, legend, caption)


def prospects_chart(
    search: JudgedSearch, candidates: Sequence[Candidate], unit: str
) -> Chart | None:
    """The likeliest losses beside the winner, each with its forecast."""
    if len(search.signs) > 1 or not search.front or not len(best := _line(search.front[0])):
        return None
    by_name = {trial.name: trial for trial in search.trials}
    shown = [one for one in candidates if one.forecast]
    if not shown:
        return None
    hues = (colour for colour in COLOURS if colour != _GREEN)
    colours = {one.trial: colour for one, colour in zip(shown, hues, strict=False)}

    def draw(axes: Axes) -> None:
        _label_time(axes, unit)
        (start, _), (end, top) = best[0], best[-1]
        axes.plot(*best.T, color=_GREEN, linewidth=2.6)
        axes.axhline(top, color=_GREEN, linestyle=":", linewidth=1)
        needed = [top]
        for place, one in enumerate(shown, 1):
            colour, line = colours[one.trial], _line(by_name[one.trial])
            x = end + 0.03 * place * max(end - start, 1)
            low, value, high = _forecast_bar(axes, x, one, colour)
            axes.plot(*line.T, color=colour)
            _dots(axes, line[-1:], colour)
            axes.plot([*line[-1:, 0], x], [*line[-1:, 1], value], "--", color=colour, alpha=0.4)
            needed += [low, high, *line[-1:, 1]]
        axes.set_xticks([tick for tick in axes.get_xticks() if start <= tick <= end])
        _frame(axes, search, needed, needed)

    legend = {"best": _GREEN} | {f"trial {name}": colour for name, colour in colours.items()}
    caption = "Bars at the right are forecasts of where each would have ended, with 90% intervals."
    return Chart("Beside the best trial", draw, legend, caption)


def savings_chart(search: JudgedSearch) -> Chart | None:
    """What the trials cost, added up, against what they would have cost with none cut short."""
    trials, ledger = search.log.trials, search.ledger
    if not any(trial.state == "complete" for trial in trials):
        return None
    savings, cuts = ledger.savings(), [ledger.cut(trial) for trial in trials]
    spent, saved = [float(ledger.spent(t)) for t in trials], [float(cut.n_units) for cut in cuts]
    title, unit = f"{savings.spent:,} of {savings.total:,}", f"{savings.unit.capitalize()}s"
    if (seconds := savings.seconds_spent) and savings.seconds_avoided is not None:
        whole = seconds + savings.seconds_avoided
        unit, length = (
            ("Hours", 3600) if whole > 7200 else ("Minutes", 60) if whole > 120 else ("Seconds", 1)
        )
        spent, saved = (
            [(t.seconds or 0) / length for t in trials],
            [c.seconds / length for c in cuts],
        )
        title = f"Time spent: {duration(seconds)} of about {duration(whole)}"
    else:
        title = f"{unit} spent: {title}"
    x, low, high = [t.number for t in trials], np.cumsum(spent), np.cumsum(np.add(spent, saved))
    full = "every trial to the end, estimated"

    def draw(axes: Axes) -> None:
        axes.plot(x, low, color=_BLUE, linewidth=2, label="spent")
        axes.plot(x, high, "--", color=_GREEN, label=full)
        axes.fill_between(x, low, high, color=_GREEN, alpha=0.15, linewidth=0)
        axes.set(xlabel="Trial", ylabel=f"{unit}, cumulative", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))

    return Chart(title, draw, {"spent": _BLUE, full: f"dashes {_GREEN}"})


def forecasts_chart(search: JudgedSearch) -> Chart | None:
    """Each finished trial's last forecast against its result."""
    finished = (trial for trial in search.trials if trial.results)
    rows = [(t.results[search.main], *t.record.forecast) for t in finished if t.record.forecast]
    if not (
        rows := [row for row in evenly(rows, _MAX_VECTOR_POINTS // 10) if all(np.isfinite(row))]
    ):
        return None
    actual, low, forecast, high = np.array(rows).T
    label = "forecast, with its 90% interval"

    def draw(axes: Axes) -> None:
        errors = [forecast - low, high - forecast]
        axes.errorbar(actual, forecast, errors, fmt="o", color=_BLUE, elinewidth=0.7, label=label)
        axes.axline((actual[0],) * 2, slope=1, color=GREY, linestyle="--", label="exact")
        axes.set(xlabel="Actual final value", ylabel="Predicted")

    caption = "Trials finish because they did well, so more of them beat their forecast than not."
    return Chart("Predicted against actual", draw, {label: _BLUE, "exact": "dashes"}, caption)


def progress_chart(search: JudgedSearch) -> Chart | None:
    """The best result so far, trial by trial."""
    main = search.main
    pairs = sorted((trial.number, trial.results[main]) for trial in search.leaders)
    pairs = [pair for pair in pairs if math.isfinite(pair[1])]
    if len(pairs) < 2 or not search.log.is_order_known:
        return None
    (x, y), sign = np.array(pairs).T, search.signs[main]
    best = sign * np.maximum.accumulate(sign * y)

    def draw(axes: Axes) -> None:
        axes.set(xlabel="Trial", ylabel=_score_label(search))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        _dots(axes, pairs, _BLUE, is_faint=len(x) > 100)
        last = search.trials[-1].number
        axes.step([*x, last], [*best, best[-1]], where="post", color=_GREEN, linewidth=1.8)
        _frame(axes, search, y, best[-1:])

    legend = {"best so far": _GREEN, "finished": _BLUE}
    return Chart("Progress", draw, legend)


def _cut_short(trial: LoggedTrial) -> LoggedTrial:
    if (stop := dry_stop(trial)) is None:
        return trial
    return dataclasses.replace(
        trial, state="pruned", curve=dict(sorted(trial.curve.items())[:stop])
    )


def _last(trial: LoggedTrial) -> float:
    return trial.curve[max(trial.curve)]


def _line(trial: LoggedTrial, n_most: int = 200) -> Floats:
    """Its finite reports as rows of step and value, thinned but with both ends."""
    line = np.array(sorted(trial.curve.items()), dtype=float).reshape(-1, 2)
    line = line[np.isfinite(line[:, 1])]
    return line[np.linspace(0, len(line) - 1, n_most).astype(int)] if len(line) > n_most else line


def _dots(axes: Axes, points: ArrayLike, colour: str, *, is_faint: bool = False) -> None:
    x, y = np.reshape(points, (-1, 2)).T
    is_many = len(x) > _MAX_VECTOR_POINTS / 5
    axes.plot(
        x,
        y,
        "o",
        color=colour,
        markersize=2.5 if is_many else 3.5 if is_faint else 5,
        mew=0,
        alpha=0.3 if is_many else 0.55 if is_faint else 0.9,
        rasterized=is_many,
    )


def _ticks(axes: Axes, values: Sequence[float], colour: str, *, is_at_foot: bool) -> None:
    """Marks on one axis, for trials that have no place on the other."""
    edge = [0.02] * len(values)
    [marks] = axes.plot(
        *((values, edge, "|") if is_at_foot else (edge, values, "_")),
        color=colour,
        transform=axes.get_xaxis_transform() if is_at_foot else axes.get_yaxis_transform(),
    )
    marks.set(alpha=0.6, rasterized=len(values) > 200)


def _forecast_bar(axes: Axes, x: float, candidate: Candidate, colour: str) -> list[float]:
    """Draw its interval and its median, and return those."""
    low, value, high = (candidate.forecast or {}).values()
    axes.plot([x, x], [low, high], color=colour, linewidth=3, alpha=0.55)
    axes.plot(x, value, "_", color=colour, markersize=8, mew=2)
    return [low, value, high]


def _frame(
    axes: Axes,
    search: JudgedSearch,
    scores: Sequence[float] | Floats,
    needed: Sequence[float] | Floats,
    usual: float = 0.5,
) -> None:
    """Leave out, and count, the scores so far below this quantile that they flatten the rest."""
    values, kept = (np.array(one, dtype=float) for one in (scores, needed))
    values, kept = values[np.isfinite(values)], kept[np.isfinite(kept)]
    if not len(values):
        axes.set_yticks([])
        return
    sign = search.signs[search.main]
    is_log = sign < 0 and values.min() > 0 and np.median(values) > 20 * values.min()
    merits, kept = (sign * (np.log(v.clip(1e-300)) if is_log else v) for v in (values, kept))
    top, middle = merits.max(), np.quantile(merits, usual)
    reach = 3 if len(merits) > 20 else 20
    floor = middle - reach * (top - middle) if middle < top else -math.inf
    bottom = min(merits[merits >= floor].min(), kept.min(initial=top))
    margin = 0.07 * (top - bottom) or 0.01 * abs(top) or 0.01
    ends = sign * np.array([bottom - margin, top + margin])
    axes.set_yscale("log" if is_log else "linear")
    axes.set_ylim(*sorted(np.exp(ends) if is_log else ends))
    if n_hidden := int(np.sum(merits < bottom - margin)):
        note = f"Too poor to show: {count(n_hidden, 'trial')}"
        axes.set_title(note, loc="right", fontsize="small", color=GREY)


def _label_time(axes: Axes, unit: str) -> None:
    axes.set(xlabel="Epoch" if unit == "epoch" else "Step", ylabel="Reported value")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))


def _score_label(search: JudgedSearch) -> str:
    way = "higher" if search.signs[search.main] > 0 else "lower"
    is_predicted = search.front and search.main in search.entry(search.front[0]).predicted
    title = _short(search.title(search.main), _MAX_LABEL // 2)
    return f"{title} ({'predicted; ' if is_predicted else ''}{way} is better)"


def _short(label: str, n_most: int = _MAX_LABEL) -> str:
    return label if len(label) <= n_most else label[: n_most - 1] + "\N{HORIZONTAL ELLIPSIS}"
