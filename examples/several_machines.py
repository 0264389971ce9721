"""One worker of a shared search. Create the study once, then start this on each machine.

optuna create-study --storage URL --study-name mlp --direction maximize
python several_machines.py URL
"""

import argparse

import optuna
from mlp_digits import objective

from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Work on the study 'mlp' in a shared database.")
    parser.add_argument("url", help="such as postgresql://user@host/optuna")
    parser.add_argument("--trials", type=int, default=100, help="in all, over every worker")
    args = parser.parse_args()

    study = optuna.load_study(
        study_name="mlp",
        storage=args.url,
        sampler=SurrogateSampler(seed=0),
        pruner=SurrogatePruner(),
    )
    study.optimize(objective, callbacks=[optuna.study.MaxTrialsCallback(args.trials, states=None)])
