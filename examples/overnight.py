"""A night's search under latency and memory limits, from the first trial to the file to ship.

python overnight.py --hours 8 --max-ms 0.05
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import optuna
import torch
from latency_digits import N_TRAIN, SHAPE, build_model, images, samples, suggest, train
from optuna.artifacts import FileSystemArtifactStore, download_artifact, upload_artifact
from optuna.artifacts.exceptions import ArtifactNotFound
from torch import nn

import nas_surrogate as ns
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, best_trial, gate, report

# More than one, since best_trial times the leaders and may pass some over.
N_KEPT = 3

parser = argparse.ArgumentParser(description="Search, then export the winner in INT8.")
parser.add_argument("--hours", type=float, default=0.02)
parser.add_argument("--max-ms", type=float, default=0.05)
parser.add_argument("--samples", type=int, default=30, help="models to calibrate on")
parser.add_argument("--epochs", type=int, default=8)
args = parser.parse_args()
torch.manual_seed(0)

Path("weights").mkdir(exist_ok=True)
store = FileSystemArtifactStore("weights")  # Or Optuna's store for S3 or GCS.


def objective(trial: optuna.Trial) -> float:
    model = build_model(suggest(trial))
    lr = trial.suggest_float("lr", 1e-4, 0.1, log=True)
    gate(trial, model)
    for epoch, accuracy in enumerate(train(model, lr, args.epochs)):
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), path := f"{folder}/weights.pt")
        key = upload_artifact(artifact_store=store, file_path=path, study_or_trial=trial)
    trial.set_user_attr("weights", key)
    return accuracy


def keep_the_leaders(study: optuna.Study, _: optuna.trial.FrozenTrial) -> None:
    finished = study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
    for trial in sorted(finished, key=lambda trial: -trial.value)[N_KEPT:]:
        with contextlib.suppress(ArtifactNotFound):
            store.remove(trial.user_attrs["weights"])


def load_trained(trial: optuna.trial.FrozenTrial) -> nn.Module:
    model, key = build_model(trial.params), trial.user_attrs["weights"]
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/weights.pt"
            download_artifact(artifact_store=store, artifact_id=key, file_path=path)
            model.load_state_dict(torch.load(path))
    except ArtifactNotFound:  # Every leader was too slow after all, so train this one again.
        *_, _ = train(model, trial.params["lr"], args.epochs)
    return model


device = ns.calibrate_device(samples(args.samples), SHAPE, precision="int8")
limits = [
    ns.LatencyConstraint(args.max_ms, device),
    ns.MemoryConstraint(max_file_bytes=40_000, max_ram_bytes=32_000, precision="int8"),
]
seconds = 3600 * args.hours
study = optuna.create_study(
    study_name="Digits overnight",
    storage="sqlite:///overnight.db",
    load_if_exists=True,
    direction="maximize",
    sampler=SurrogateSampler(build_model, SHAPE, constraints=limits),
    pruner=SurrogatePruner(time_budget=seconds),
)
study.optimize(objective, timeout=seconds, callbacks=[keep_the_leaders])

winner = best_trial(study)
model = load_trained(winner)
file = ns.export_model(
    model, SHAPE, "winner.onnx", precision="int8", samples=images[:N_TRAIN], constraints=limits
)
report(study, "overnight.html")
print(f"Best accuracy {winner.value:.3f} with {winner.params}")
print(f"winner.onnx {'meets' if file.feasible else 'breaks'} the limits: {file.reason}")
