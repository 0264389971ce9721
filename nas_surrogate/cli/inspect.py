"""``nas-surrogate inspect``: a model's features, and what the surrogates predict for it."""

from __future__ import annotations

import argparse
import difflib
import math
import os
import warnings
from typing import Any

from torch import nn

from nas_surrogate import catalog
from nas_surrogate._internal.imports import import_and_call, import_extra, importable, users_code
from nas_surrogate.cli.output import Result, format_table
from nas_surrogate.features import Features
from nas_surrogate.features.counting import CountedModel
from nas_surrogate.latency.profile import DeviceProfile
from nas_surrogate.latency.settings import PRECISIONS
from nas_surrogate.limits.memory import file_bytes, ram_bytes
from nas_surrogate.surrogates.base import Surrogate

_DEFAULT_PRIOR = "lemur-prior"
_COUNTS = {
    "params": "Parameters",
    "macs": "MACs per sample",
    "flops": "FLOPs per sample",
    "layers": "Layers",
    "depth": "Depth",
    "peak_activation_elements": "Peak activations",
}


def run(args: argparse.Namespace) -> Result:
    """Count the model and ask each surrogate."""
    surrogates = _load_surrogates(args.surrogate, args.all)
    with importable(os.getcwd()):
        model = _build_model(args.model)
        with users_code(f"Counting {args.model}"):
            counted = CountedModel.of(model, args.input_shape, counter=args.counter, locate=True)
    features = counted.features
    settings = {"lr": args.lr, "batch": args.batch, "epoch": args.epoch, **dict(args.set)}
    predictions = {name: _predict(one, features, settings) for name, one in surrogates.items()}
    files = {one: file_bytes(features, one) for one in PRECISIONS}
    ram = {one: ram_bytes(features, one) for one in PRECISIONS}
    fields = [*_COUNTS, "depthwise_conv_count", "uncounted", "lemur"]
    work = {kind: own._asdict() for kind, own in features.work.items()}
    facts = {
        "model": args.model,
        "input_shape": args.input_shape,
        "counter": args.counter,
        "settings": settings,
        "features": {**{name: getattr(features, name) for name in fields}, "work": work},
        "memory": {"file_bytes": files, "ram_bytes": ram, "peak_layer": counted.peak_layer},
        "predictions": predictions,
    }
    counts = [(label, f"{getattr(features, name):,}") for name, label in _COUNTS.items()]
    calls = [(kind, f"{own.n_calls:,}", f"{own.macs:,}") for kind, own in features.work.items()]
    lemur = [(name, f"{int(value):,}") for name, value in features.lemur.items()]
    sizes = [
        ("Bytes", *PRECISIONS),
        ("File", *(f"{n:,}" for n in files.values())),
        ("RAM in TFLite Micro", *(f"{n:,}" if n else "-" for n in ram.values())),
    ]
    uncounted = ", ".join(features.uncounted)
    given = ", ".join(f"{name} {value:g}" for name, value in settings.items())
    paragraphs = [
        f"{args.model} at {'x'.join(map(str, args.input_shape))}",
        format_table(counts, right=[1]),
        uncounted and f"MACs may be too low. These operators have no rule: {uncounted}",
        format_table(sizes, right=[1, 2]) + f"\nThe activations peak in {counted.peak_layer}.",
        format_table([("Operators", "Calls", "MACs"), *calls], right=[1, 2]) if calls else "",
        "Formula inputs (LEMUR's conventions, not true counts)\n" + format_table(lemur, right=[1]),
        f"Predictions for {given}\n"
        + format_table([_row(name, **one) for name, one in predictions.items()], right=[1]),
        "Built-in surrogates are rough priors: use them to rank models, not to forecast a score.",
    ]
    if features.depthwise_conv_count:
        paragraphs[-1] += "\nThe published formulas are unreliable on depthwise networks like this."
    return Result(facts, paragraphs)


def _row(name: str, value: float, **rest: Any) -> list[str]:
    figure = "-" if math.isnan(value) else f"{value:.3f}" if abs(value) < 1e6 else f"{value:.1e}"
    when = "" if rest["epoch"] is None else f" at epoch {rest['epoch']}"
    return [name, figure, f"{rest['target']}{when} ({rest['units']})", "; ".join(rest["notes"])]


def _load_surrogates(names: list[str] | None, every: bool) -> dict[str, Surrogate]:
    built_in = {name: catalog.load(name) for name in catalog.BUILT_IN} if every else {}
    chosen = {name: s for name, s in built_in.items() if s.card.direction == "maximize"}
    names = names or ([] if every else [_DEFAULT_PRIOR])
    return chosen | {name: catalog.load(name) for name in names}


def _predict(surrogate: Surrogate, features: Features, given: dict[str, float]) -> dict[str, Any]:
    card, row, estimate = surrogate.card, features.columns() | given, None
    if isinstance(surrogate, DeviceProfile):
        precision = "int8" if given.get("fp32") == 0 else None
        row = surrogate.columns(features, precision=precision) | row
        estimate = surrogate._estimate(features, precision)
    # Some kinds of surrogate cope with an unknown input; the others answer NaN.
    missing = [name for name in dict.fromkeys([*surrogate.inputs, *card.ranges]) if name not in row]
    filled = {**dict.fromkeys(missing, math.nan), **row}
    with warnings.catch_warnings(action="ignore"):  # The notes say the same.
        value, in_range = float(surrogate.predict(filled)[0]), bool(surrogate.in_range(filled)[0])
    notes = [
        f"{name} {row[name]:g} is outside the fitted range {low:g} to {high:g}"
        for name, (low, high) in card.ranges.items()
        if name in row and not low <= row[name] <= high
    ]
    if estimate and math.isfinite(estimate.ms):
        interval = "90% interval {:.3g} to {:.3g}".format(*estimate.interval(0.9))
        notes, in_range = [estimate.unreliable_reason or interval], not estimate.unreliable_reason
    elif missing:
        notes.append(f"not given: {', '.join(missing)} (use --set)")
    elif not math.isfinite(value):
        notes.append("undefined for these inputs")
    return {
        "value": value if math.isfinite(value) else math.nan,
        "target": card.target,
        "units": card.units,
        "epoch": card.epoch,
        "in_range": in_range,
        "notes": notes,
        "limits": card.limits,
    }


def _build_model(spec: str) -> nn.Module:
    if ":" not in spec:
        return _torchvision_model(spec)
    found = import_and_call(spec)
    if not isinstance(found, nn.Module):
        raise ValueError(
            f"{spec} gave a value of type {type(found).__name__}. Name a torch.nn.Module, "
            "or a class or function that returns one."
        )
    return found


def _torchvision_model(name: str) -> nn.Module:
    if name.endswith(".py"):
        raise ValueError(f"Name the callable that builds the model too, as in {name}:build.")
    models = import_extra("torchvision.models", extra="vision")
    # Only classifiers: by default the detectors and segmenters download a backbone's weights.
    known = models.list_models(module=models)
    if name.lower() not in known:
        close = difflib.get_close_matches(name.lower(), known) or ["resnet18", "mobilenet_v2"]
        raise ValueError(
            f"{name!r} is not a torchvision classifier. Try {', '.join(close)}, "
            "or module:callable for any other model."
        )
    # Counts do not depend on the weights, and these two warn about theirs unless told.
    options = {"init_weights": False} if name.lower() in ("googlenet", "inception_v3") else {}
    return models.get_model(name.lower(), weights=None, **options)
