"""Tune the fine-tuning of a small pretrained model with Trainer.hyperparameter_search.

pip install transformers accelerate
python huggingface_trainer.py
"""

import argparse
import os
import tempfile

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # It is read on import.

import optuna
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    Trainer,
    TrainingArguments,
)

from nas_surrogate.optuna import SurrogatePruner, SurrogateSampler

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# A stand-in for your data. The words to validate on are not trained on, so pretraining counts.
BAD = "awful dull poor terrible bland weak dreadful lousy horrible boring miserable disappointing"
GOOD = "great lovely superb fine brilliant charming splendid good excellent wonderful fun pleasant"
THINGS = ("film", "meal", "hotel", "book")

tokenizer = AutoTokenizer.from_pretrained(MODEL)


def reviews(words: slice) -> list[dict]:
    return [
        {**tokenizer(f"The {thing} was {word}."), "label": label}
        for label, adjectives in enumerate((BAD, GOOD))
        for word in adjectives.split()[words]
        for thing in THINGS
    ]


def model_init() -> PreTrainedModel:
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)
    model.base_model.embeddings.requires_grad_(False)
    return model


def hp_space(trial: optuna.Trial) -> dict[str, float]:
    return {
        "learning_rate": trial.suggest_float("learning_rate", 1e-6, 1e-2, log=True),
        "per_device_train_batch_size": trial.suggest_categorical("batch_size", [16, 32]),
        "weight_decay": trial.suggest_float("weight_decay", 1e-4, 0.3, log=True),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Tune a small pretrained text classifier.")
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            model_init=model_init,
            args=TrainingArguments(
                folder,
                num_train_epochs=args.epochs,
                eval_strategy="epoch",
                save_strategy="no",
                report_to="none",
            ),
            train_dataset=reviews(slice(8)),
            eval_dataset=reviews(slice(8, None)),
            processing_class=tokenizer,
        )
        best = trainer.hyperparameter_search(
            hp_space,
            compute_objective=lambda metrics: metrics["eval_loss"],
            n_trials=args.trials,
            direction="minimize",
            backend="optuna",
            sampler=SurrogateSampler(seed=0),
            pruner=SurrogatePruner(columns={"optimizer": "adamw"}),
            storage="sqlite:///trainer.db",
        )
    print(f"Best loss {best.objective:.3f} with {best.hyperparameters}")
