"""Times the probes in this folder and fills in timings.csv. Needs only numpy and onnxruntime.

This file is copied beside exported probes, to be run on the device. Probes that already have a
timing are skipped, so a stopped run goes on where it was.
"""

import argparse
import csv
import time
from pathlib import Path

import numpy as np
import onnxruntime

COLUMNS = ["probe", "ms", "runtime", "provider", "threads"]


def time_model(path: Path, provider: str, threads: int) -> float:
    """The lower quartile, in ms, of at least five runs and half a second, after a warm-up."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = onnxruntime.InferenceSession(str(path), options, providers=[provider])
    if provider not in session.get_providers():
        raise SystemExit(f"{provider} did not start. Choose one of {session.get_providers()}.")
    types = {"tensor(float)": "float32"}
    feeds = {
        value.name: np.ones(value.shape, types.get(value.type, value.type[len("tensor(") : -1]))
        for value in session.get_inputs()
    }
    session.run(None, feeds)
    seconds: list[float] = []
    end = time.perf_counter() + 0.5
    while (start := time.perf_counter()) < end or len(seconds) < 5:
        session.run(None, feeds)
        seconds.append(time.perf_counter() - start)
    return 1e3 * float(np.percentile(seconds, 25))


def main() -> None:
    """Time each probe that has no timing yet, and save after each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", default="CPUExecutionProvider")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    table = Path(__file__).with_name("timings.csv")
    rows = list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))
    for row in rows:
        if row["ms"]:
            continue
        try:
            ms = time_model(table.with_name(row["probe"] + ".onnx"), args.provider, args.threads)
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


if __name__ == "__main__":
    main()
