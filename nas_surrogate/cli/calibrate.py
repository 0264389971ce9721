"""``nas-surrogate calibrate``: time models on a device and save its profile."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from nas_surrogate._internal.imports import import_and_call, importable, users_code
from nas_surrogate.cli.output import Result, check_outputs, format_table
from nas_surrogate.latency.calibrate import calibrate_device
from nas_surrogate.latency.remote import TIMINGS, export_probes
from nas_surrogate.latency.settings import TimingSettings

_SCORES = {
    "held_out_median_error": "Median error",
    "held_out_within_10_percent": "Within 10%",
    "held_out_within_20_percent": "Within 20%",
}
_CLASHES = {
    "timings": ("export", "models", "input_shape", "time_budget", "n_timings"),
    "export": ("base", "time_budget"),
}
_N_TERMS_SHOWN = 12


def run(args: argparse.Namespace) -> Result:
    """Export the probes, or fit and save a profile."""
    given = {name for name, value in vars(args).items() if value}
    for option, others in _CLASHES.items():
        if option in given and (other := next((one for one in others if one in given), "")):
            raise ValueError(f"--{option} cannot go with --{other.replace('_', '-')}. Drop one.")
    if not args.timings and (args.probes or args.term):
        raise ValueError("--probes and --term describe a table of timings. Add --timings FILE.")
    with importable(os.getcwd()):
        try:
            return _export(args) if args.export else _calibrate(args)
        except TypeError as error:
            if args.models is None:
                raise
            raise ValueError(f"--models {args.models}: {error}") from error


def _calibrate(args: argparse.Namespace) -> Result:
    check_outputs([args.out], [args.timings])
    out = Path(args.out).expanduser()
    progress_file = out.with_name(out.name + ".partial")
    names = ["input_shape", "threads", "batch_size", "precision", "provider", "timings", "probes"]
    options = {name: getattr(args, name) for name in [*names, "base", "time_budget", "n_timings"]}
    profile = calibrate_device(
        _models(args.models), terms=args.term, name=out.stem, resume=progress_file, **options
    )
    profile.save(out)
    if not args.timings:
        progress_file.unlink(missing_ok=True)
    n_timings, settings = profile._model.n_timings, asdict(profile.settings)
    facts = {
        "path": args.out,
        "n_timings": n_timings,
        "settings": settings,
        "scores": profile.card.scores,
        "formula": str(profile),
        "caution": profile._why_no_limit() or None,
    }
    lines = f"  {profile}".splitlines()
    if len(lines) > _N_TERMS_SHOWN + 1:
        lines[_N_TERMS_SHOWN:] = ["+ smaller terms, which --json lists"]
    scores = [(label, f"{profile.card.scores[name]:.1%}") for name, label in _SCORES.items()]
    use = facts["caution"] or f"Use it as LatencyConstraint(max_ms, {args.out!r})."
    paragraphs = [
        format_table((k, str(v)) for k, v in {"timings": n_timings, **settings}.items() if v),
        "\n  ".join(["Latency in ms", *lines]),
        "On each timed model, when left out of the fit\n" + format_table(scores, right=[1]),
        f"Saved {args.out}. {use}",
    ]
    return Result(facts, paragraphs)


def _export(args: argparse.Namespace) -> Result:
    from nas_surrogate.latency.measure import as_subjects  # A table of timings needs no torch.

    folder = Path(args.export)
    settings = TimingSettings(batch_size=args.batch_size, precision=args.precision)
    subjects, total = as_subjects(_models(args.models), args.input_shape, settings, args.n_timings)
    with tqdm(subjects, total=total, desc="Exporting", unit="model") as bar:
        n_probes = len(export_probes(bar, folder.expanduser(), settings, args.provider))
    text = (
        f"Wrote {n_probes} probes to {folder}.\n"
        "On the device, run time_probes.py, or time each file with your own tool and fill in "
        f"{TIMINGS}.\nThen run: nas-surrogate calibrate --timings {folder / TIMINGS}"
    )
    return Result({"folder": args.export, "n_probes": n_probes}, [text])


def _models(spec: str | None) -> Any:
    def guarded(models: Iterator[Any]) -> Iterator[Any]:
        # A generator runs the user's code only as its models are asked for.
        with users_code(f"Getting models from {spec}"):
            yield from models

    found = import_and_call(spec) if spec else None
    return guarded(found) if isinstance(found, Iterator) else found
