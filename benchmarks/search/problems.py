"""The searches of the real-training benchmark, each sized to train in a second or two."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from optuna.trial import BaseTrial
from torch import nn
from torch.nn import functional as F

from benchmarks.search.cnn_spaces import SPACES, Images, Params, load_images, suggest_cnn, train

_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# WordNet's lexicographer files for acts, animals, artifacts, foods, people and plants.
_KINDS = ("04", "05", "06", "13", "18", "20")
_N_TOKENS, _N_TRAIN, _N_VALID = 9, 180, 240


class Cnn:
    """CNNs from scratch, on photographs of hands that sign digits. Their cost varies widely."""

    n_steps: int | None = 5

    def __init__(self, data: Path) -> None:
        whole = load_images(data, "sign_digits")
        parts = whole.x_train[:800], whole.y_train[:800], whole.x_valid[:400], whole.y_valid[:400]
        self.images = Images(*parts, whole.n_classes)
        self.shape, self._space = self.images.shape, SPACES["cnn"]._replace(n_epochs=self.n_steps)

    def suggest(self, trial: BaseTrial) -> None:
        suggest_cnn(trial, widths=(2, 64), min_batch=8)

    def build(self, params: Params) -> nn.Module:
        return self._space.build(params, self.shape, self.images.n_classes)

    def train(self, params: Params, model: nn.Module) -> Iterator[float]:
        return train(self._space, params, model, self.images)

    @torch.no_grad()
    def latency_ms(self, model: nn.Module, n_repeats: int = 5) -> float:
        """The CPU time of a batch of 16, at its quickest."""
        model, batch, times = copy.deepcopy(model).eval(), self.images.x_valid[:16], []
        for _ in range(n_repeats):
            started = time.process_time()
            model(batch)
            times.append(time.process_time() - started)
        return 1000 * min(times)


class Text:
    """Fine-tunes MiniLM's first layer to tell, from the start of a definition, a noun's kind.

    The embeddings stay as they are. The number of epochs is searched, and the schedule follows it.
    """

    n_steps, shape = None, None

    def __init__(self, nouns: Path) -> None:
        from transformers import AutoModel, AutoTokenizer, logging

        entries = [line.split(" | ") for line in nouns.read_text().splitlines() if line[0] != " "]
        tokenizer, rng = AutoTokenizer.from_pretrained(_ENCODER), np.random.default_rng(0)
        n_each, tokens = (_N_TRAIN + _N_VALID) // len(_KINDS), []
        for kind in _KINDS:
            texts = [text.split(";")[0] for head, text in entries if head.split()[1] == kind]
            encoded = tokenizer(rng.choice(texts, 5 * n_each, replace=False).tolist())["input_ids"]
            # All are cut to one length, so none needs padding.
            tokens.append([ids[:_N_TOKENS] for ids in encoded if len(ids) > _N_TOKENS][:n_each])
        logging.set_verbosity_error()  # It would list the layers that are left out.
        pretrained = AutoModel.from_pretrained(_ENCODER, num_hidden_layers=1).eval()
        with torch.no_grad():
            self._x = pretrained.embeddings(torch.tensor(tokens).transpose(0, 1).flatten(0, 1))
        self._y, self._encoder = torch.arange(len(_KINDS)).repeat(n_each), pretrained.encoder

    def suggest(self, trial: BaseTrial) -> None:
        trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True)
        trial.suggest_int("num_train_epochs", 1, 5)
        trial.suggest_int("batch_size", 8, 64, log=True)
        trial.suggest_float("warmup_ratio", 0.0, 0.5)
        trial.suggest_float("weight_decay", 1e-4, 0.3, log=True)

    def build(self, params: Params) -> nn.Module:
        head = nn.Linear(self._x.shape[-1], len(_KINDS))
        return nn.ModuleDict({"encoder": copy.deepcopy(self._encoder), "head": head})

    def train(self, params: Params, model: nn.Module) -> Iterator[float]:
        def logits(x: torch.Tensor) -> torch.Tensor:
            return model["head"](model["encoder"](x).last_hidden_state.mean(1))

        n_updates = params["num_train_epochs"] * math.ceil(_N_TRAIN / params["batch_size"])
        rates = {"lr": params["learning_rate"], "weight_decay": params["weight_decay"]}
        optimizer = torch.optim.AdamW(model.parameters(), **rates, fused=True)
        corners = [0, params["warmup_ratio"], 1], [0, 1, 0]
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda update: float(np.interp((update + 0.5) / n_updates, *corners))
        )
        for _ in range(params["num_train_epochs"]):
            model.train()
            for batch in torch.randperm(_N_TRAIN).split(params["batch_size"]):
                optimizer.zero_grad()
                F.cross_entropy(logits(self._x[batch]), self._y[batch]).backward()
                optimizer.step()
                schedule.step()
            model.eval()
            with torch.no_grad():
                is_right = logits(self._x[_N_TRAIN:]).argmax(1) == self._y[_N_TRAIN:]
            yield is_right.float().mean().item()
