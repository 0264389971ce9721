"""Time our import and each ``--help`` beside ``import optuna``.

    python -m benchmarks.start_up

Each time is the wall time of a whole new process, with its bytecode already cached. The commands
take turns, so that a change in the machine's load reaches them all.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from nas_surrogate.cli.main import COMMANDS

PEER = "import optuna"


def commands() -> dict[str, list[str]]:
    program = str(Path(sysconfig.get_path("scripts"), "nas-surrogate"))
    sources = ["pass", PEER, "import nas_surrogate"]
    helps = [["--help"], *([name, "--help"] for name in COMMANDS)]
    return {
        **{source: [sys.executable, "-c", source] for source in sources},
        **{" ".join(["nas-surrogate", *words]): [program, *words] for words in helps},
    }


def time_ms(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return (time.perf_counter() - started) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    n_rounds = parser.parse_args().rounds
    timed = commands()
    # The first round fills the caches.
    _, *rounds = (
        {name: time_ms(command) for name, command in timed.items()} for _ in range(n_rounds + 1)
    )
    peer = statistics.median(times[PEER] for times in rounds)
    print(f"| Command | Median, ms | Range, ms | Share of `{PEER}` |")
    print("|---|---|---|---|")
    for name in timed:
        own = [times[name] for times in rounds]
        median = statistics.median(own)
        spread = f"{min(own):.0f} to {max(own):.0f}"
        print(f"| `{name}` | {median:.0f} | {spread} | {median / peer:.2f} |")


if __name__ == "__main__":
    main()
