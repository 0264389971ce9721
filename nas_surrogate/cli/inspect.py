"""``nas-surrogate inspect``: a model's features, and what the surrogates predict for it."""

from __future__ import annotations

import argparse
import difflib
import math
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nas_surrogate._internal.imports import import_and_call, import_extra, importable, users_code
from nas_surrogate.cli.option_types import positive_count, positive_number, setting, shape
from nas_surrogate.cli.output import format_table
from nas_surrogate.features import Features

if TYPE_CHECKING:
    from torch import nn

    from nas_surrogate.latency.profile import DeviceProfile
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add(
        "model",
        help="a torchvision name such as resnet18, or module:callable, where the module can be "
        "imported from the current folder and the callable returns a torch module",
    )
    add(
        "--input-shape",
        type=shape,
        default="3x224x224",
        metavar="SHAPE",
        help="the shape of one sample, without the batch (default: %(default)s)",
    )
    add("--lr", type=positive_number, default=0.01, help="learning rate (default: %(default)s)")
    add("--batch", type=positive_count, default=64, help="batch size (default: %(default)s)")
    add("--epoch", type=positive_count, default=50, help="epochs trained (default: %(default)s)")
    add(
        "--set",
        type=setting,
        action="append",
        default=[],
        metavar="COLUMN=NUMBER",
        help="another input that a surrogate reads, such as momentum=0.9; may be repeated",
    )
    add(
        "--counter",
        choices=("operators", "thop"),
        default="operators",
        help="what counts the MACs (default: %(default)s)",
    )
    add(
        "--surrogate",
        action="append",
        metavar="NAME_OR_FILE",
        help="predict with this one; may be repeated (default: the default prior)",
    )
    add("--all", action="store_true", help="predict with every built-in surrogate of accuracy too")


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Count the model and ask each surrogate."""
    from nas_surrogate.features.counting import CountedModel
    from nas_surrogate.latency.profile import DeviceProfile
    from nas_surrogate.latency.settings import PRECISIONS
    from nas_surrogate.limits.memory import file_bytes, ram_bytes

    surrogates = _load_surrogates(args.surrogate, args.all)
    with importable(os.getcwd()):
        model = _build_model(args.model)
        with users_code(f"Counting {args.model}"):
            counted = CountedModel.of(model, args.input_shape, counter=args.counter, locate=True)
    features = counted.features
    settings = {"lr": args.lr, "batch": args.batch, "epoch": args.epoch, **dict(args.set)}
    row = {**features.columns(), **settings}
    return {
        "model": args.model,
        "input_shape": args.input_shape,
        "counter": args.counter,
        "settings": settings,
        "features": {
            **{name: getattr(features, name) for name in _COUNTS},
            "depthwise_conv_count": features.depthwise_conv_count,
            "uncounted": features.uncounted,
            "lemur": features.lemur,
            "work": {kind: work._asdict() for kind, work in features.work.items()},
        },
        "memory": {
            "file_bytes": {one: file_bytes(features, one) for one in PRECISIONS},
            "ram_bytes": {one: ram_bytes(features, one) for one in PRECISIONS},
            "peak_layer": counted.peak_layer,
        },
        "predictions": {
            name: _predict_latency(one, features, row)
            if isinstance(one, DeviceProfile)
            else _predict(one, row)
            for name, one in surrogates.items()
        },
    }


def render(result: Mapping[str, Any]) -> str:
    """The features and the predictions as tables."""
    features = result["features"]
    counts = [(label, f"{features[name]:,}") for name, label in _COUNTS.items()]
    work = [(kind, f"{w['n_calls']:,}", f"{w['macs']:,}") for kind, w in features["work"].items()]
    lemur = [(name, f"{int(value):,}") for name, value in features["lemur"].items()]
    settings = ", ".join(f"{name} {value:g}" for name, value in result["settings"].items())
    predictions = [
        (name, _value_text(entry["value"]), _target_text(entry), "; ".join(entry["notes"]))
        for name, entry in result["predictions"].items()
    ]
    memory = result["memory"]
    sizes = [
        ("Bytes", *memory["file_bytes"]),
        ("File", *(f"{n:,}" for n in memory["file_bytes"].values())),
        ("RAM in TFLite Micro", *(f"{n:,}" if n else "-" for n in memory["ram_bytes"].values())),
    ]
    uncounted = ", ".join(features["uncounted"])
    sections = [
        f"{result['model']} at {'x'.join(map(str, result['input_shape']))}",
        format_table(counts, right=[1]),
        uncounted and f"MACs may be too low. These operators have no rule: {uncounted}",
        format_table(sizes, right=[1, 2]) + f"\nThe activations peak in {memory['peak_layer']}.",
        format_table([("Operators", "Calls", "MACs"), *work], right=[1, 2]) if work else "",
        "Formula inputs (LEMUR's conventions, not true counts)\n" + format_table(lemur, right=[1]),
        f"Predictions for {settings}\n" + format_table(predictions, right=[1]),
        "Built-in surrogates are rough priors: use them to rank models, not to forecast a score.",
    ]
    if features["depthwise_conv_count"]:
        sections[-1] += "\nThe published formulas are unreliable on depthwise networks like this."
    return "\n\n".join(section for section in sections if section)


def _value_text(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if abs(value) < 1e6 else f"{value:.1e}"


def _target_text(entry: Mapping[str, Any]) -> str:
    when = "" if entry["epoch"] is None else f" at epoch {entry['epoch']}"
    return f"{entry['target']}{when} ({entry['units']})"


def _load_surrogates(names: list[str] | None, every: bool) -> dict[str, Surrogate]:
    from nas_surrogate import catalog

    built_in = {name: catalog.load(name) for name in catalog.BUILT_IN} if every else {}
    chosen = {name: s for name, s in built_in.items() if s.card.direction == "maximize"}
    names = names or ([] if every else [_DEFAULT_PRIOR])
    return chosen | {name: catalog.load(name) for name in names}


def _predict(surrogate: Surrogate, row: Mapping[str, float]) -> dict[str, Any]:
    card = surrogate.card
    # Some kinds of surrogate cope with an unknown input; the others answer NaN.
    missing = [name for name in dict.fromkeys([*surrogate.inputs, *card.ranges]) if name not in row]
    filled = {**dict.fromkeys(missing, math.nan), **row}
    value = float(surrogate.predict(filled)[0])
    notes = [
        f"{name} {row[name]:g} is outside the fitted range {low:g} to {high:g}"
        for name, (low, high) in card.ranges.items()
        if name in row and not low <= row[name] <= high
    ]
    if missing:
        notes.append(f"not given: {', '.join(missing)} (use --set)")
    elif not math.isfinite(value):
        notes.append("undefined for these inputs")
    return {
        "value": value if math.isfinite(value) else None,
        "target": card.target,
        "units": card.units,
        "epoch": card.epoch,
        "in_range": bool(surrogate.in_range(filled)[0]),
        "notes": notes,
        "limits": card.limits,
    }


def _predict_latency(
    profile: DeviceProfile, features: Features, row: Mapping[str, float]
) -> dict[str, Any]:
    precision = "int8" if row.get("fp32") == 0 else None
    with warnings.catch_warnings(action="ignore"):  # The notes say the same.
        entry = _predict(profile, {**profile.columns(features, precision=precision), **row})
    estimate = profile._estimate(features, precision)
    if math.isfinite(estimate.ms):
        low, high = estimate.interval(0.9)
        note = estimate.unreliable_reason or f"90% interval {low:.3g} to {high:.3g}"
        entry.update(notes=[note], in_range=not estimate.unreliable_reason)
    return entry


def _build_model(spec: str) -> nn.Module:
    if ":" not in spec:
        return _torchvision_model(spec)
    found = import_and_call(spec)
    from torch import nn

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
