"""``nas-surrogate demo``: a real CNN search, and what the surrogates saved in it."""

from __future__ import annotations

import argparse
import functools
import time
import warnings
from collections import Counter
from typing import Any

import torch
from optuna import Study, create_study, logging, samplers
from tqdm import tqdm

from nas_surrogate.cli.arguments import DEMO_IMAGES, DEMO_SIDE
from nas_surrogate.cli.cnn_search import Split, build_model, objective, split
from nas_surrogate.cli.output import Result, check_outputs, format_table, wrap
from nas_surrogate.dataset.images import load_images
from nas_surrogate.features import extract_features
from nas_surrogate.logs.optuna_study import read_study
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, report
from nas_surrogate.replay.peers import make_peer
from nas_surrogate.reporting.savings import Ledger, fate_of

_MIN_IMAGES = 8
_TINY_AREA = 256
_COUNTS = {
    "epochs_spent": "Epochs spent",
    "epochs_avoided": "Avoided",
    "n_stopped": "Stopped",
    "n_finished": "Finished",
    "seconds": "Seconds",
}


def run(args: argparse.Namespace) -> Result:
    """Run the search, and its twin if asked, and write the report."""
    check_outputs([args.report], [args.data])
    images = load_images(
        args.data,
        max_images=DEMO_IMAGES,
        max_side=DEMO_SIDE,
        seed=args.seed,
        cache_dir=args.cache_dir,
    )
    if (n_images := len(images.y)) < _MIN_IMAGES:
        raise ValueError(f"The demo needs {_MIN_IMAGES} images or more, but got {n_images}.")
    logging.set_verbosity(logging.WARNING)
    name, data = args.data or "digits", split(images)
    _, height, width = shape = images.x.shape[1:]
    if height * width <= _TINY_AREA:
        torch.set_num_threads(1)  # On such small tensors, more threads only wait for each other.
    build = functools.partial(build_model, shape=shape, n_classes=data.n_classes)
    study = create_study(
        direction="maximize",
        sampler=SurrogateSampler(build, shape, seed=args.seed),
        pruner=SurrogatePruner(max_steps=args.epochs),
        study_name=f"Small CNNs on {name}",
    )
    with warnings.catch_warnings(action="ignore"):  # Optuna calls this experimental.
        study.set_metric_names(["accuracy"])
    torch.optim.SGD([torch.zeros(1)])  # Its imports take seconds, which are no search's.
    searches = {"surrogate": (ours := _search("surrogate", study, data, args))}
    if args.compare:
        twin = create_study(
            direction="maximize",
            sampler=samplers.TPESampler(seed=args.seed),
            pruner=make_peer(args.compare, args.epochs),
            study_name=f"demo-{args.seed}",  # Hyperband draws its brackets from the name.
        )
        searches[args.compare] = _search(args.compare, twin, data, args)
    facts = {
        "data": name,
        "n_images": n_images,
        "input_shape": shape,
        "n_classes": data.n_classes,
        "n_trials": args.trials,
        "n_epochs": args.epochs,
        "searches": searches,
    }
    rows = [
        [key, f"{own['best']['accuracy']:.3f}", *(f"{own[count]:,.0f}" for count in _COUNTS)]
        for key, own in searches.items()
    ]
    best = "Best model: trial {trial}, {params:,} parameters, {macs:,} MACs".format(**ours["best"])
    settings = ", ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in study.best_params.items()
    )
    reasons = [f"Trial {number} {reason}" for number, reason in ours["sample_reasons"].items()]
    paragraphs = [
        f"{name}: {n_images:,} images of {'x'.join(map(str, shape))}, {data.n_classes} classes. "
        f"{args.trials} trials of up to {args.epochs} epochs.",
        format_table([["Search", "Best accuracy", *_COUNTS.values()], *rows], right=range(1, 7)),
        "\n".join([best, f"  {settings}", *reasons]),
    ]
    try:
        saved = report(study, args.report)["saved"]
    except OSError as error:
        facts |= {"report": None, "error": f"The report was not saved: {error}"}
    else:
        facts |= {"report": args.report, "saved": saved}
        paragraphs += [f"Wrote {args.report}. Open it in a browser.\n{wrap(saved['summary'][0])}"]
    return Result(facts, paragraphs)


def _search(name: str, study: Study, data: Split, args: argparse.Namespace) -> dict[str, Any]:
    started = time.perf_counter()
    with tqdm(total=args.trials, desc=name, unit="trial", leave=False, disable=None) as bar:
        study.optimize(
            lambda trial: objective(trial, data, args.epochs, args.seed),
            n_trials=args.trials,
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
