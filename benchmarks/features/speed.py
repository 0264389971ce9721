"""Time and memory of ``extract_features`` beside thop and bare ``FlopCounterMode``.

    OMP_NUM_THREADS=1 python -m benchmarks.features.speed

Times are medians of CPU time, with the counters taking turns. thop and ``FlopCounterMode`` are
given a model that is ready for them (in eval mode; already on the meta device) and not a copy.
"""

from __future__ import annotations

import argparse
import copy
import importlib
import itertools
import json
import resource
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable

import torch
from torch import nn

Shape = tuple[int, int, int]
COUNTERS = ("ours", "thop", "FlopCounterMode, meta", "FlopCounterMode, CPU")


def small_cnn(width: int = 16) -> nn.Module:
    layers: list[nn.Module] = []
    for a, b in itertools.pairwise((3, width, 2 * width, 4 * width)):
        layers += [nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10))


def torchvision_model(name: str) -> nn.Module:
    return importlib.import_module("torchvision").models.get_model(name)


def prepare(counter: str, model: nn.Module, shape: Shape) -> Callable[[], int]:
    """Return a function that counts MACs. Its imports are part of its first call."""
    device = "meta" if counter.endswith("meta") else "cpu"
    model = (copy.deepcopy(model).to(device) if device == "meta" else model).eval()

    def count() -> int:
        if counter == "ours":
            from nas_surrogate.features import extract_features

            return extract_features(model, shape).macs
        x = torch.zeros(1, *shape, device=device)
        if counter == "thop":
            import thop

            return int(thop.profile(model, (x,), verbose=False)[0])
        from torch.utils.flop_counter import FlopCounterMode

        with torch.no_grad(), FlopCounterMode(display=False) as mode:
            model(x)
        return mode.get_total_flops() // 2

    return count


def cpu_ms(function: Callable[[], int]) -> float:
    start = time.process_time()
    function()
    return 1000 * (time.process_time() - start)


def compare(title: str, cases: list[tuple[nn.Module, Shape]]) -> None:
    """Print each counter's median over the cases after the first, which warms it up."""
    times: dict[str, list[float]] = {counter: [] for counter in COUNTERS}
    for index, (model, shape) in enumerate(cases):
        turn = index % len(COUNTERS)
        for counter in COUNTERS[turn:] + COUNTERS[:turn]:
            times[counter].append(cpu_ms(prepare(counter, model, shape)))
    row(title, [statistics.median(values[1:]) for values in times.values()])


def first_call(counter: str, side: int) -> dict[str, float]:
    """Measure the first call of a new process, on the small CNN."""
    command = [sys.executable, "-m", __spec__.name, "--first-call", counter, str(side)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def row(title: str, values: list[float]) -> None:
    print(f"| {title} | " + " | ".join(f"{value:,.1f}" for value in values) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-call", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.first_call:
        counter, side = options.first_call
        count = prepare(counter, small_cnn(), (3, int(side), int(side)))
        before = peak_mib()
        print(json.dumps({"ms": cpu_ms(count), "mib": peak_mib() - before}))
        return

    print("| | " + " | ".join(COUNTERS) + " |")
    # These come first, as a child process starts with its parent's peak memory.
    small, large = ([first_call(counter, side) for counter in COUNTERS] for side in (32, 2048))
    row("Small CNN, first call in the process, ms", [result["ms"] for result in small])
    row("Small CNN, 32 px, added peak MiB", [result["mib"] for result in small])
    row("Small CNN, 2048 px, added peak MiB", [result["mib"] for result in large])

    sizes = list(itertools.product(range(8, 25), range(28, 37)))
    compare("Small CNN, new shapes, ms", [(small_cnn(w), (3, s, s)) for w, s in sizes])
    compare("Small CNN, repeat, ms", [(small_cnn(), (3, 32, 32))] * 150)
    compare("Tiny CNN (width 4, 8 px), repeat, ms", [(small_cnn(4), (3, 8, 8))] * 150)
    resnet = torchvision_model("resnet50")
    # Sides a whole stride apart give every layer a shape that it has not had before.
    sides = [(160, 160), (160, 320), (320, 160), (192, 256), (256, 192), (224, 256), (192, 224)]
    compare("ResNet-50, new shapes, ms", [(resnet, (3, *side)) for side in sides])
    compare("ResNet-50, repeat, ms", [(resnet, (3, 224, 224))] * 8)

    for name in ("resnet50", "mobilenet_v2", "vit_b_16", "swin_t"):
        model = torchvision_model(name)
        row(f"{name}, M MACs", [prepare(c, model, (3, 224, 224))() / 1e6 for c in COUNTERS])


if __name__ == "__main__":
    main()
