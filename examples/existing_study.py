"""Go on with a study that Optuna's defaults began: first as a dry run, then for real."""

import optuna
from mlp_digits import objective

from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler, report

STORAGE = "sqlite:///existing.db"

if __name__ == "__main__":
    # This stands for the study that you have. It refuses to run twice in one folder.
    tpe = optuna.samplers.TPESampler(seed=0)
    old = optuna.create_study(study_name="mlp", storage=STORAGE, direction="maximize", sampler=tpe)
    old.optimize(objective, n_trials=8)

    pruner = SurrogatePruner(dry_run=True)
    study = optuna.load_study(study_name="mlp", storage=STORAGE, sampler=tpe, pruner=pruner)
    study.optimize(objective, n_trials=8)
    report(study, "dry-run.html")  # What would have been saved, and lost.

    sampler, pruner = SurrogateSampler(seed=0), SurrogatePruner()
    study = optuna.load_study(study_name="mlp", storage=STORAGE, sampler=sampler, pruner=pruner)
    study.optimize(objective, n_trials=12)
    print(f"Best accuracy {study.best_value:.3f} with {study.best_params}")
