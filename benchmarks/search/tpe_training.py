"""Real training with TPE choosing the candidates: our pruner against Hyperband and halving.

    python -m benchmarks.search.tpe_training DATA [--seeds 10]

Each search runs until it has spent the budget of epochs and also made the number of trials, and
is scored at both points. Searches are kept in build/tpe, so an interrupted run goes on.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
import optuna
import torch

from benchmarks.search.cnn_spaces import SPACES, Images, load_images, train
from benchmarks.search.replay import digest, print_table
from nas_surrogate.optuna import SurrogatePruner, gate
from nas_surrogate.replay.peers import make_peer
from nas_surrogate.replay.summary import mean

PRUNERS = ("ours", "hyperband", "halving")
BUDGET_FULL_RUNS = 8
N_TRIALS = 30

Log = list[tuple[int, float | None]]  # For each trial, its epochs and its result if it finished.


def run_search(space: str, images: Images, name: str, seed: int) -> Log:
    build, n_epochs = SPACES[space]

    def objective(trial: optuna.Trial) -> float:
        torch.manual_seed(1000 * seed + trial.number)
        setup = build(trial, images)
        if name == "ours":
            gate(trial, setup.model, images.shape)
        for epoch, accuracy in enumerate(train(setup, images, n_epochs), start=1):
            trial.report(accuracy, epoch)
            if epoch < n_epochs and trial.should_prune():
                raise optuna.TrialPruned()
        return accuracy

    is_ours = name == "ours"
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=SurrogatePruner(max_steps=n_epochs, seed=seed)
        if is_ours
        else make_peer(name, n_epochs),
        study_name=f"tpe-{seed}",
    )
    log: Log = []
    while len(log) < N_TRIALS or sum(epochs for epochs, _ in log) < BUDGET_FULL_RUNS * n_epochs:
        study.optimize(objective, n_trials=1)
        trial = study.get_trials(deepcopy=False)[-1]
        is_finished = trial.state == optuna.trial.TrialState.COMPLETE
        log.append((len(trial.intermediate_values), trial.value if is_finished else None))
    return log


def score(log: Log, budget: int) -> tuple[float, float, int]:
    """The best result within the budget, the best of the first trials, and the latter's cost."""
    spent = np.cumsum([epochs for epochs, _ in log])
    results = np.array([result or 0.0 for _, result in log])
    return results[spent <= budget].max(), results[:N_TRIALS].max(), spent[N_TRIALS - 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--space", choices=SPACES, default="cnn")
    parser.add_argument("--datasets", nargs="+", default=["fashion_mnist", "cifar10"])
    args = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    budget = BUDGET_FULL_RUNS * SPACES[args.space][1]
    images = {dataset: load_images(args.data, dataset) for dataset in args.datasets}
    scores = np.zeros((args.seeds, len(images), len(PRUNERS), 3))
    for seed, dataset_index, pruner_index in np.ndindex(scores.shape[:3]):
        dataset, name = args.datasets[dataset_index], PRUNERS[pruner_index]
        version = digest() if name == "ours" else f"optuna-{optuna.__version__}"
        path = Path("build/tpe", version, f"{args.space}-{dataset}-{name}-{seed}.json")
        if not path.exists():
            log = run_search(args.space, images[dataset], name, seed)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(log))
        scores[seed, dataset_index, pruner_index] = score(json.loads(path.read_text()), budget)

    rows = []
    for dataset_index, dataset in enumerate(images):
        ours = scores[:, dataset_index, 0]
        for pruner_index, name in enumerate(PRUNERS):
            own = scores[:, dataset_index, pruner_index]
            cells = []
            for column in (0, 1):
                gain = mean(100 * (ours[:, column] - own[:, column]))
                cells.append(f"{100 * own[:, column].mean():.1f}")
                cells.append("{:+.1f} ({:+.1f} to {:+.1f})".format(*gain) if pruner_index else "")
            rows.append([dataset, name, *cells, f"{own[:, 2].mean():.0f}"])
    header = ["Data", "Pruner", f"Best in {budget} epochs, %", "Ours gains"]
    print_table([*header, f"Best of {N_TRIALS} trials, %", "Ours gains", "Their epochs"], rows)


if __name__ == "__main__":
    main()
