"""The most accurate CNN that fits a microcontroller's flash and RAM in INT8."""

import argparse

import optuna
import torch
from latency_digits import SHAPE, build_model, suggest, train

import nas_surrogate as ns
from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, best_trial, gate, report

# RAM is the whole arena of TFLite Micro, and the file the larger of .tflite and ONNX.
limit = ns.MemoryConstraint(max_file_bytes=32_000, max_ram_bytes=8_000, precision="int8")


def objective(trial: optuna.Trial, n_epochs: int) -> float:
    model = build_model(suggest(trial))
    lr = trial.suggest_float("lr", 1e-4, 0.1, log=True)
    gate(trial, model)
    for epoch, accuracy in enumerate(train(model, lr, n_epochs)):
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned()
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()
    torch.manual_seed(0)

    study = optuna.create_study(
        study_name="Digits on a microcontroller",
        direction="maximize",
        sampler=SurrogateSampler(build_model, SHAPE, constraints=[limit], seed=0),
        pruner=SurrogatePruner(),
    )
    study.optimize(lambda trial: objective(trial, args.epochs), n_trials=args.trials)
    winner = best_trial(study)
    report(study, "microcontroller.html")
    print(f"Best accuracy {winner.value:.3f} with {winner.params}")
    print(winner.user_attrs["ns_decision"])
