"""``nas-surrogate demo``: a real CNN search, and what the surrogates saved in it."""

from __future__ import annotations

import argparse
import functools
import textwrap
import time
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nas_surrogate.cli.output import check_outputs, format_table

if TYPE_CHECKING:
    from optuna import Study

    from nas_surrogate.cli.cnn_search import Split

_MAX_IMAGES = 3000
_MAX_SIDE = 32
_MIN_IMAGES = 8
_TINY_AREA = 256
_N_TRIALS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add(
        "--data",
        help="an .npz file, a folder with a subfolder of images per class, or a torchvision "
        f"dataset's name. Up to {_MAX_IMAGES} images are used, at up to {_MAX_SIDE} pixels "
        "(default: scikit-learn's digits)",
    )
    add("--cache-dir", help="where torchvision's datasets are kept, and downloaded to if missing")
    add("--trials", type=int, help=f"trials to propose (default: {_N_TRIALS})")
    add("--epochs", type=int, default=10, help="epochs of a full trial (default: %(default)s)")
    add("--seed", type=int, default=0, help="seeds the data, sampler and training (default: 0)")
    add(
        "--compare",
        nargs="?",
        const="median",
        choices=("median", "halving", "hyperband"),
        help="also run TPE with one of Optuna's pruners (default: median, as in Optuna)",
    )
    add("--report", default="demo-report.html", metavar="FILE", help="(default: %(default)s)")


def run(args: argparse.Namespace) -> dict[str, Any]:
    """Run the search, and its twin if asked, and write the report."""
    for name, lowest in (("trials", 5), ("epochs", 1), ("seed", 0)):
        if (value := getattr(args, name)) is not None and value < lowest:
            raise ValueError(f"--{name} must be at least {lowest}, but got {value}.")
    check_outputs([args.report], [args.data] if args.data else [])

    from nas_surrogate.dataset.images import load_images

    images = load_images(
        args.data,
        max_images=_MAX_IMAGES,
        max_side=_MAX_SIDE,
        seed=args.seed,
        cache_dir=args.cache_dir,
    )
    if len(images.y) < _MIN_IMAGES:
        raise ValueError(f"The demo needs {_MIN_IMAGES} images or more, but got {len(images.y)}.")

    import optuna
    import torch

    from nas_surrogate.cli.cnn_search import build_model, split
    from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, report
    from nas_surrogate.replay.peers import make_peer

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    data = split(images)
    _, height, width = shape = images.x.shape[1:]
    n_trials = args.trials or _N_TRIALS
    if height * width <= _TINY_AREA:
        torch.set_num_threads(1)  # On such small tensors, more threads only wait for each other.
    build = functools.partial(build_model, shape=shape, n_classes=data.n_classes)
    name = args.data or "digits"
    create = functools.partial(optuna.create_study, direction="maximize")
    studies = {
        "surrogate": create(
            sampler=SurrogateSampler(build, shape, seed=args.seed),
            pruner=SurrogatePruner(max_steps=args.epochs),
            study_name=f"Small CNNs on {name}",
        )
    }
    if args.compare:
        studies[args.compare] = create(
            sampler=optuna.samplers.TPESampler(seed=args.seed),
            pruner=make_peer(args.compare, args.epochs),
            study_name=f"demo-{args.seed}",  # Hyperband draws its brackets from the name.
        )
    with warnings.catch_warnings(action="ignore"):  # Optuna calls this experimental.
        studies["surrogate"].set_metric_names(["accuracy"])
    torch.optim.SGD([torch.zeros(1)])  # Its imports take seconds, which are no search's.
    result = {
        "data": name,
        "n_images": len(images.y),
        "input_shape": shape,
        "n_classes": data.n_classes,
        "n_trials": n_trials,
        "n_epochs": args.epochs,
        "searches": {key: _search(key, s, data, n_trials, args) for key, s in studies.items()},
    }
    try:
        saved = report(studies["surrogate"], args.report)["saved"]
    except OSError as error:
        return {**result, "report": None, "error": f"The report was not saved: {error}"}
    return {**result, "report": args.report, "saved": saved}


def render(result: Mapping[str, Any]) -> str:
    """The searches as a table, the best model, and the time that was saved."""
    header = ["Search", "Best accuracy", "Epochs spent", "Avoided", "Stopped", "Finished"]
    header += ["Seconds"]
    rows = [
        [
            name,
            f"{search['best']['accuracy']:.3f}",
            *(f"{search[key]:,}" for key in ("epochs_spent", "epochs_avoided")),
            *(str(search[key]) for key in ("n_stopped", "n_finished")),
            f"{search['seconds']:.0f}",
        ]
        for name, search in result["searches"].items()
    ]
    ours = result["searches"]["surrogate"]
    best = ours["best"]
    settings = ", ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in best["settings"].items()
    )
    lines = [
        f"{result['data']}: {result['n_images']:,} images of "
        f"{'x'.join(map(str, result['input_shape']))}, {result['n_classes']} classes. "
        f"{result['n_trials']} trials of up to {result['n_epochs']} epochs.",
        "",
        format_table([header, *rows], right=range(1, len(header))),
        "",
        f"Best model: trial {best['trial']}, {best['params']:,} parameters, {best['macs']:,} MACs",
        f"  {settings}",
        *(f"Trial {number} {reason}" for number, reason in ours["sample_reasons"].items()),
    ]
    if result["report"]:
        saving = textwrap.fill(result["saved"]["summary"][0], 100)
        lines += ["", f"Wrote {result['report']}. Open it in a browser.", saving]
    return "\n".join(lines)


def _search(
    name: str, study: Study, data: Split, n_trials: int, args: argparse.Namespace
) -> dict[str, Any]:
    from tqdm import tqdm

    from nas_surrogate.cli.cnn_search import build_model, objective
    from nas_surrogate.features import extract_features
    from nas_surrogate.logs.optuna_study import read_study
    from nas_surrogate.reporting.savings import Ledger, fate_of

    started = time.perf_counter()
    with tqdm(total=n_trials, desc=name, unit="trial", leave=False, disable=None) as bar:
        study.optimize(
            lambda trial: objective(trial, data, args.epochs, args.seed),
            n_trials=n_trials,
            callbacks=[lambda study, trial: bar.update()],
        )
    seconds = time.perf_counter() - started

    trials, best, shape = read_study(study).trials, study.best_trial, data.x_train.shape[1:]
    features = extract_features(build_model(best.params, shape, data.n_classes), shape)
    savings, fates = Ledger(trials).savings(), Counter(map(fate_of, trials))
    samples = {fate_of(one): one for one in trials if one.state == "pruned" and one.decision}
    return {
        "best": {
            "trial": best.number,
            "accuracy": best.value,
            "params": features.params,
            "macs": features.macs,
            "settings": best.params,
        },
        "epochs_spent": savings.spent,
        "epochs_avoided": max(savings.total - savings.spent, 0),
        **{f"n_{fate}": fates[fate] for fate in ("rejected", "stopped", "finished")},
        "seconds": seconds,
        "sample_reasons": {one.number: one.decision for one in samples.values()},
    }
