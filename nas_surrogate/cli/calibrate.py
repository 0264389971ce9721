"""``nas-surrogate calibrate``: time models on a device and save its profile."""

from __future__ import annotations

import argparse
import os
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nas_surrogate._internal.imports import import_and_call, importable, users_code
from nas_surrogate.cli.option_types import positive_count, positive_number, shape
from nas_surrogate.cli.output import format_table

_SCORES = {
    "held_out_median_error": "Median error",
    "held_out_within_10_percent": "Within 10%",
    "held_out_within_20_percent": "Within 20%",
}
_N_TERMS_SHOWN = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add("--out", default="device.json", metavar="FILE", help="the profile (default: %(default)s)")
    add("--base", metavar="NAME_OR_FILE", help="a profile or published formula to correct")

    add = parser.add_argument_group("what to time (default: the built-in probes)").add_argument
    add(
        "--models",
        metavar="MODULE:CALLABLE",
        help="a function that returns samples of your search space: a list of torch modules, or "
        "of (module, input shape) pairs",
    )
    add("--input-shape", type=shape, metavar="SHAPE", help="one sample's shape, such as 3x32x32")
    add(
        "--n-timings",
        type=positive_count,
        metavar="N",
        help="time or export only the N models that tell the most about the rest, such as 10",
    )
    add(
        "--time-budget",
        type=positive_number,
        metavar="SECONDS",
        help="time no more models after this (default: 270 for the probes, else no limit)",
    )

    add = parser.add_argument_group("how models are run").add_argument
    add("--threads", type=positive_count, default=1, help="(default: %(default)s)")
    add("--batch-size", type=positive_count, default=1, help="(default: %(default)s)")
    add("--precision", choices=("fp32", "int8"), default="fp32", help="(default: %(default)s)")
    add("--provider", default="cpu", help="ONNX Runtime's execution provider (default: cpu)")

    add = parser.add_argument_group("another device").add_argument
    add("--export", metavar="FOLDER", help="write the models there as ONNX, and time nothing")
    add(
        "--timings",
        metavar="FILE",
        help="fit a table with a column ms, and either exported probes' names or features",
    )
    add("--probes", metavar="FOLDER", help="the exported probes (default: beside the timings)")
    add(
        "--term",
        action="append",
        metavar="FORMULA",
        help="a column of the table, or a formula of columns, to put a price on; may be repeated "
        "(default: every numeric column that is no outcome or identifier)",
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Export the probes, or fit and save a profile."""
    _check_combination(args)
    with importable(os.getcwd()):
        try:
            return _export(args) if args.export else _calibrate(args)
        except TypeError as error:
            if args.models is None:
                raise
            raise ValueError(f"--models {args.models}: {error}") from error


def render(result: Mapping[str, Any]) -> str:
    """What was written, and what to do with it."""
    if "folder" in result:
        folder = Path(result["folder"])
        return (
            f"Wrote {result['n_probes']} probes to {folder}.\n"
            "On the device, run time_probes.py, or time each file with your own tool and fill in "
            "timings.csv.\n"
            f"Then run: nas-surrogate calibrate --timings {folder / 'timings.csv'}"
        )
    lines = result["formula"].splitlines()
    if len(lines) > _N_TERMS_SHOWN + 1:
        lines[_N_TERMS_SHOWN:] = ["+ smaller terms, which --json lists"]
    scores = [(label, f"{result['scores'][name]:.1%}") for name, label in _SCORES.items()]
    settings = [(k, str(v)) for k, v in result["settings"].items() if v is not None]
    use = result["caution"] or f"Use it as LatencyConstraint(max_ms, {result['path']!r})."
    return "\n\n".join(
        [
            format_table([("timings", str(result["n_timings"])), *settings]),
            "Latency in ms\n" + textwrap.indent("  " + "\n".join(lines), "  "),
            "On each timed model, when left out of the fit\n" + format_table(scores, right=[1]),
            f"Saved {result['path']}. {use}",
        ]
    )


def _check_combination(args: argparse.Namespace) -> None:
    clashes = {
        "timings": ("export", "models", "input_shape", "time_budget", "n_timings"),
        "export": ("base", "time_budget"),
    }
    for option, others in clashes.items():
        for other in others:
            if getattr(args, option) and getattr(args, other):
                raise ValueError(
                    f"--{option} cannot go with --{other.replace('_', '-')}. Drop one."
                )
    if not args.timings and (args.probes or args.term):
        raise ValueError("--probes and --term describe a table of timings. Add --timings FILE.")


def _calibrate(args: argparse.Namespace) -> dict[str, Any]:
    from nas_surrogate.latency.calibrate import calibrate_device

    out = Path(args.out).expanduser()
    if out.is_dir() or not out.parent.is_dir():
        raise ValueError(f"--out {args.out} must name a file in a folder that exists.")
    if args.timings and out.resolve() == Path(args.timings).expanduser().resolve():
        raise ValueError(f"--out {args.out} would replace the timings. Choose another file.")
    progress_file = out.with_name(out.name + ".partial")
    profile = calibrate_device(
        _models(args.models) if args.models else None,
        args.input_shape,
        threads=args.threads,
        batch_size=args.batch_size,
        precision=args.precision,
        provider=args.provider,
        timings=args.timings,
        probes=args.probes,
        terms=args.term,
        base=args.base,
        name=out.stem,
        resume=progress_file,
        time_budget=args.time_budget,
        n_timings=args.n_timings,
    )
    profile.save(out)
    if not args.timings:
        progress_file.unlink(missing_ok=True)
    return {
        "path": args.out,
        "n_timings": profile._model.n_timings,
        "settings": asdict(profile.settings),
        "scores": profile.card.scores,
        "formula": str(profile),
        "caution": profile._why_no_limit() or None,
    }


def _export(args: argparse.Namespace) -> dict[str, Any]:
    from tqdm.auto import tqdm

    from nas_surrogate.latency.measure import as_subjects
    from nas_surrogate.latency.remote import export_probes
    from nas_surrogate.latency.settings import TimingSettings

    models = _models(args.models) if args.models else None
    settings = TimingSettings(batch_size=args.batch_size, precision=args.precision)
    subjects, total = as_subjects(models, args.input_shape, settings, args.n_timings)
    with tqdm(subjects, total=total, desc="Exporting", unit="model") as bar:
        names = export_probes(bar, Path(args.export).expanduser(), settings, args.provider)
    return {"folder": args.export, "n_probes": len(names)}


def _models(spec: str) -> Any:
    found = import_and_call(spec)
    return _guarded(found, spec) if isinstance(found, Iterator) else found


def _guarded(models: Iterator[Any], spec: str) -> Iterator[Any]:
    """A generator runs the user's code only as its models are asked for."""
    with users_code(f"Getting models from {spec}"):
        yield from models
