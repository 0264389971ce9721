"""Times the probes in this folder and fills in timings.csv. Needs only numpy and onnxruntime.

This file is copied beside exported probes, to be run on the device. Probes that already have a
timing are skipped, so a stopped run goes on where it was. ``measure_latency`` loads its models
through it too, so that both time the same thing.
"""

from __future__ import annotations

import argparse
import csv
import json
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

# ONNX Runtime reports to Microsoft unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

if os.environ["ORT_DISABLE_TELEMETRY"] == "1":
    onnxruntime.disable_telemetry_events()  # For older releases, and an earlier import.

COLUMNS = ["probe", "ms", "runtime", "provider", "threads"]
_CPU = "CPUExecutionProvider"
_CUDA, _TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
_LOG_FATAL_ONLY = 4


class IdleProviderError(RuntimeError):
    """ONNX Runtime gave the whole model to the CPU, which it does without complaint."""


def load_model(
    path: Path, provider: str, threads: int, feeds: Mapping[str, Any] | None = None, gpu: int = 0
) -> Callable[..., Any]:
    """Run the model on ``feeds`` or on ones. Return a function that does so, or takes others."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _LOG_FATAL_ONLY
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    # Otherwise an idle session's threads spin on, and take the cores from the next one's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # In every release, a profile tells which provider ran each node.
    options.enable_profiling = provider != _CPU
    options.profile_file_prefix = str(path)
    chosen: dict[str, dict[str, int]] = {provider: {}}
    if provider in (_CUDA, _TENSORRT):
        if hasattr(onnxruntime, "preload_dlls"):  # From 1.21. It finds the libraries of pip's CUDA.
            onnxruntime.preload_dlls()
        # CUDA runs what TensorRT cannot. Its default is TF32, which has 10 bits of mantissa.
        chosen = {provider: {"device_id": gpu}, _CUDA: {"device_id": gpu, "use_tf32": 0}}
    providers = list({**chosen, _CPU: {}}.items())
    session = onnxruntime.InferenceSession(str(path), options, providers, enable_fallback=False)
    session.disable_fallback()  # Older releases ignore the keyword.
    used = {v.name: _ones(v) if feeds is None else feeds[v.name] for v in session.get_inputs()}
    session.run(None, used)
    if provider != _CPU:
        _check_that_it_ran(provider, session)
    return lambda given=used: session.run(None, given)


def _ones(value: Any) -> Any:
    name = value.type[len("tensor(") : -1]
    return np.ones(value.shape, "float32" if name == "float" else name)


def _check_that_it_ran(provider: str, session: Any) -> None:
    profile = Path(session.end_profiling())
    events = json.loads(profile.read_text(encoding="utf-8"))
    profile.unlink()
    if provider not in session.get_providers():
        raise IdleProviderError(
            f"{provider} is installed but did not start, so the CPU would have been timed in its "
            "place. Check its drivers and libraries."
        )
    if not any(event.get("args", {}).get("provider") == provider for event in events):
        raise IdleProviderError(
            f"{provider} took none of the model's operators, so the CPU would have been timed in "
            "its place. Choose another provider or precision."
        )


def time_model(path: Path, provider: str, threads: int, gpu: int) -> float:
    """The lower quartile, in ms, of at least five runs and half a second, after a warm-up."""
    run = load_model(path, provider, threads, gpu=gpu)
    seconds: list[float] = []
    end = time.perf_counter() + 0.5
    while (start := time.perf_counter()) < end or len(seconds) < 5:
        run()
        seconds.append(time.perf_counter() - start)
    return 1e3 * float(np.percentile(seconds, 25))


def main() -> None:
    """Time each probe that has no timing yet, and save after each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", default=_CPU, choices=onnxruntime.get_available_providers())
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--gpu", type=int, default=0, help="its number, for CUDA or TensorRT")
    args = parser.parse_args()
    table = Path(__file__).with_name("timings.csv")
    rows = list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))
    if not all({"probe", "ms"} <= set(row) <= set(COLUMNS) for row in rows):
        raise SystemExit(
            f"{table} must have the columns probe and ms, separated by commas, as when it was "
            "exported. Copy that file here again."
        )
    for row in rows:
        if row["ms"]:
            continue
        try:
            path = table.with_name(row["probe"] + ".onnx")
            ms = time_model(path, args.provider, args.threads, args.gpu)
        except Exception as error:
            print(row["probe"], "failed:", error)
            continue
        runtime = f"onnxruntime {onnxruntime.__version__}"
        row.update(ms=f"{ms:.5g}", runtime=runtime, provider=args.provider, threads=args.threads)
        print(row["probe"], row["ms"], "ms")
        with table.with_suffix(".tmp").open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS)
            writer.writeheader()
            writer.writerows(rows)
        table.with_suffix(".tmp").replace(table)
    if not any(row["ms"] for row in rows):
        raise SystemExit("No probe could be timed.")


if __name__ == "__main__":
    main()
