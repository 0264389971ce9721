"""The gate and the pruner with PyTorch Lightning, on one process or on several DDP ranks.

pip install lightning optuna-integration
python examples/lightning_search.py --devices 2
"""

import argparse
import multiprocessing

import lightning.pytorch as pl
import optuna
import torch
from lightning.pytorch.strategies import DDPStrategy
from optuna_integration import PyTorchLightningPruningCallback
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from nas_surrogate import SizeConstraint
from nas_surrogate.optuna import SurrogatePruner, explain, gate

EPOCHS = 5
# Each trial starts its ranks anew, and a fork server spares them seconds of imports.
START_METHOD = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
PRELOADED = ["lightning.pytorch", "nas_surrogate.optuna", "sklearn.datasets", "torch._dynamo"]


class Classifier(pl.LightningModule):
    def __init__(self, units: int, lr: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, units), nn.ReLU(), nn.Linear(units, 10))
        self.lr = lr

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)

    def teardown(self, stage: str) -> None:
        # Gloo's threads can abort a rank that exits with its process group open.
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def objective(trial: optuna.Trial, n_devices: int) -> float:
    model = Classifier(
        trial.suggest_int("units", 8, 256, log=True), trial.suggest_float("lr", 1e-4, 0.3, log=True)
    )
    # The gate runs here, in the study's own process, so a rejected trial starts no ranks.
    gate(trial, model, input_shape=(64,), constraints=[SizeConstraint(max_params=15_000)])

    x, y = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y))
    train, valid = random_split(digits, [0.75, 0.25], torch.Generator().manual_seed(0))
    pruning = PyTorchLightningPruningCallback(trial, monitor="accuracy")
    trainer = pl.Trainer(
        max_epochs=EPOCHS,
        accelerator="cpu",
        devices=n_devices,
        strategy=DDPStrategy(start_method=START_METHOD) if n_devices > 1 else "auto",
        callbacks=[pruning],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(train, batch_size=64, shuffle=True), DataLoader(valid, 512))
    pruning.check_pruned()
    return trainer.callback_metrics["accuracy"].item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Search over small classifiers with Lightning.")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--storage", default="sqlite:///lightning.db", help="DDP needs a database")
    args = parser.parse_args()
    torch.manual_seed(0)
    if START_METHOD == "forkserver":
        multiprocessing.set_forkserver_preload(PRELOADED)
    study = optuna.create_study(
        direction="maximize",
        storage=args.storage,
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=SurrogatePruner(),
    )
    study.optimize(lambda trial: objective(trial, args.devices), n_trials=args.trials)
    print(explain(study)[["number", "decision", "value", "steps"]].to_string())
    print(f"Best accuracy {study.best_value:.3f} with {study.best_params}")
