"""Each command's options. Nothing slow is imported, so help and mistakes are answered at once."""

from __future__ import annotations

import math
import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

_T = TypeVar("_T")

DEMO_IMAGES, DEMO_SIDE = 3000, 32
_DIRECTIONS = ("maximize", "minimize")
_IMAGES = "an .npz file, a folder with a subfolder of images per class, a torchvision dataset"
_LOGS = (
    "an Optuna database URL, SQLite file or journal file; an NNI experiment's folder, database or "
    "export; a folder of Lightning's CSV logs; or a table as CSV, .xlsx, Parquet or JSON"
)


def _reader(
    expected: str, convert: Callable[[str], _T], is_valid: Callable[[_T], object]
) -> Callable[[str], _T]:
    """For argparse's ``type=``."""

    def read(text: str) -> _T:
        with suppress(OverflowError, ValueError):
            if is_valid(value := convert(text)):
                return value
        raise ArgumentTypeError(f"expected {expected}, got {text!r}")

    return read


def _whole(least: int) -> Callable[[str], int]:
    return _reader(f"a whole number from {least}", int, lambda number: float(number) >= least)


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.split(r"[xX,\s]+", text.strip("()[], "))))


def _named_number(text: str) -> tuple[str, float]:
    name, value = text.rsplit("=", 1)
    return name, float(value)


def _sides(text: str) -> list[str]:
    return [side.strip() for side in text.split("=", 1)]


_count = _whole(1)
_positive = _reader("a positive number", float, lambda number: 0 < number < math.inf)
_share = _reader("a share between 0 and 1", float, lambda number: 0 < number < 1)
_shape = _reader("positive sizes such as 3x32x32", _sizes, lambda sizes: min(sizes) > 0)
_setting = _reader("COLUMN=NUMBER", _named_number, lambda pair: pair[0] and math.isfinite(pair[1]))
_condition = _reader("COLUMN=VALUE", _sides, lambda sides: len(sides) == 2)
_plot = _reader(".png, .svg or .pdf", Path, lambda p: p.suffix.lower() in (".png", ".svg", ".pdf"))


def demo(parser: ArgumentParser) -> None:
    """Run a real CNN search, and show what the surrogates saved."""
    add = parser.add_argument
    most = f"{DEMO_IMAGES} images at {DEMO_SIDE} pixels"
    add("--data", help=f"{_IMAGES}; up to {most} (default: scikit-learn's digits)")
    add("--cache-dir", help="where torchvision's datasets are kept, and downloaded to if missing")
    add("--trials", type=_whole(5), default=30, help="trials to propose")
    add("--epochs", type=_count, default=10, help="epochs of a full trial")
    add("--seed", type=_whole(0), default=0, help="seeds the data, sampler and training")
    add(
        "--compare",
        nargs="?",
        const="median",
        choices=("median", "halving", "hyperband"),
        help="also run TPE with one of Optuna's pruners (default: median, as in Optuna)",
    )
    add("--report", default="demo-report.html", metavar="FILE", help="the page")


def report(parser: ArgumentParser) -> None:
    """Write one page on what a search found, saved and may have lost."""
    add = parser.add_argument
    add("source", help=_LOGS)
    add("-o", "--out", default="report.html", metavar="FILE", help="the page")
    add("--study", metavar="NAME", help="the study's name, if the storage holds several")
    add("--direction", choices=_DIRECTIONS, nargs="+", help="of each objective, if not recorded")
    add("--value", metavar="COLUMN", help="a table's column of results, if its name is unusual")


def inspect(parser: ArgumentParser) -> None:
    """Print a model's features and what the surrogates predict for it."""
    add = parser.add_argument
    add(
        "model",
        help="a torchvision name such as resnet18, or module:callable, where the module can be "
        "imported from the current folder and the callable returns a torch module",
    )
    add("--input-shape", type=_shape, default="3x224x224", help="one sample's, without the batch")
    add("--lr", type=_positive, default=0.01, help="learning rate")
    add("--batch", type=_count, default=64, help="batch size")
    add("--epoch", type=_count, default=50, help="epochs trained")
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="COLUMN=NUMBER",
        help="another input that a surrogate reads, such as momentum=0.9",
    )
    add("--counter", choices=("operators", "thop"), default="operators", help="counts the MACs")
    add("--surrogate", action="append", help="a name or a file, in place of the default prior")
    add("--all", action="store_true", help="predict with every built-in surrogate of accuracy too")


def replay(parser: ArgumentParser) -> None:
    """Compare our sampler and pruner with Optuna's on a study or a table of curves."""
    add = parser.add_argument
    add("source", help=_LOGS)
    add("--study", metavar="NAME", help="the study's name, if the storage holds several")
    add("--seeds", type=_whole(2), default=16, help="searches per row")
    add("--top", type=_share, default=0.05, help="the share of runs that count as winners")
    add("--plot", type=_plot, metavar="FILE", help="save progress against cost, as PNG, SVG or PDF")
    add("--surrogate", help="a name, a file or none, in place of the default prior")
    add("--mode", choices=("safe", "fast"), default="safe", help="our pruner's")
    add("--max-reject-rate", type=float, default=0.7, help="our gate's cap")
    add("--no-gate", action="store_true", help="use our pruner without gate()")

    add = parser.add_argument_group("tables (default: recognised by name)").add_argument
    add("--direction", choices=_DIRECTIONS, help="which way the value is better")
    add("--run", metavar="COLUMN", help="the column that tells runs apart")
    add("--step", metavar="COLUMN", help="the column of epochs")
    add("--value", metavar="COLUMN", help="the column of reported values")
    add("--seconds", metavar="COLUMN", help="the column of times")
    add("--params", metavar="COLUMN", nargs="*", help="the columns of hyperparameters")
    add("--where", type=_condition, action="append", metavar="COLUMN=VALUE", help="only these rows")


def calibrate(parser: ArgumentParser) -> None:
    """Time models on a device and save a profile that predicts their latency."""
    add = parser.add_argument
    add("--out", default="device.json", metavar="FILE", help="the profile")
    add("--base", metavar="NAME_OR_FILE", help="a profile or published formula to correct")

    add = parser.add_argument_group("what to time (default: the built-in probes)").add_argument
    add(
        "--models",
        metavar="MODULE:CALLABLE",
        help="a function that returns samples of your search space: a list of torch modules, or "
        "of (module, input shape) pairs",
    )
    add("--input-shape", type=_shape, metavar="SHAPE", help="one sample's shape, such as 3x32x32")
    add("--n-timings", type=_count, metavar="N", help="only the N that tell most about the rest")
    add("--time-budget", type=_positive, help="in seconds (default: 270 for the probes, else none)")

    add = parser.add_argument_group("how models are run").add_argument
    add("--threads", type=_count, default=1, help="within one operator")
    add("--batch-size", type=_count, default=1, help="samples in one run")
    add("--precision", choices=("fp32", "int8"), default="fp32", help="of weights and activations")
    add("--provider", default="cpu", help="ONNX Runtime's execution provider")

    add = parser.add_argument_group("another device").add_argument
    add("--export", metavar="FOLDER", help="write the models there as ONNX, and time nothing")
    add("--timings", metavar="FILE", help="fit a table of ms, with probes' names or features")
    add("--probes", metavar="FOLDER", help="the exported probes (default: beside the timings)")
    add(
        "--term",
        action="append",
        metavar="FORMULA",
        help="a column of the table, or a formula of columns, to put a price on (default: every "
        "numeric column that is no outcome or identifier)",
    )


def dataset(parser: ArgumentParser) -> None:
    """Measure an image dataset and predict the accuracy of models on it, untrained."""
    add = parser.add_argument
    add("data", help=f"{_IMAGES}, or module:name for a Dataset, an (x, y) pair or its function")
    add("--out", metavar="FILE", help="save the dataset's surrogate as JSON")
    add("--n-train", type=_count, help="how many images a model will train on (default: all)")
    add("--train-seconds", type=_positive, help="of one of your runs (default: a small CNN's)")
    add("--seed", type=int, default=0, help="picks the sample")
    add("--no-cache", action="store_true", help="neither reuse nor keep the measures")


def refit(parser: ArgumentParser) -> None:
    """Find a formula for accuracy or latency in trial logs, and validate it."""
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help=_LOGS)
    add("-o", "--out", default="formula.json", metavar="FILE", help="the surrogate")
    add("--report", metavar="FILE", help="also write the analysis as an HTML file")
    add("--base", metavar="FILE", help="a dataset surrogate to update, in place of a search")

    add = parser.add_argument_group("what to fit (default: recognised by name)").add_argument
    add("--target", metavar="COLUMN", help="the column or objective to predict")
    add("--features", nargs="+", metavar="COLUMN", help="the columns that the formula may read")
    add("--group", nargs="+", metavar="COLUMN", help="names each row's dataset or device")
    add("--family", metavar="COLUMN", help="names each row's family of architectures")
    add("--direction", choices=_DIRECTIONS, help="which way the target is better")
    add("--study", nargs="+", metavar="NAME", help="if the storage has several")

    add = parser.add_argument_group("the search").add_argument
    add("--time-budget", type=_positive, metavar="SECONDS", help="(default: about 2 minutes)")
    add("--engine", choices=("operon", "pysr"), default="operon", help="finds the formulas")
    add("--max-nodes", type=_count, default=30, metavar="N", help="of a formula")
    add("--n-jobs", type=int, default=-1, metavar="N", help="workers, or -1 for one per core")
    add("--seed", type=int, default=42, metavar="N", help="repeats a refit")


# A module of this package has each one's name, and its `run` returns a `Result`. Bad input is a
# ValueError or an OSError, and a missing extra an ImportError.
COMMANDS = {f.__name__: f for f in (demo, report, inspect, replay, calibrate, dataset, refit)}
