"""The usual names of parameters, metrics and columns."""

from __future__ import annotations

import re
from functools import lru_cache

LATENCY = "latency_ms"
_USUAL_NAMES = {
    "lr": r"(\w+_)?(lr|learning_?rate)(_init|_0)?|lr0|eta0?",
    "batch": r"(\w*train_|mini_?)?(batch(_?size)?|bsz?)",
    "momentum": r"(sgd_)?mom(entum)?",
    "dropout": r"(\w+_)?(dropout(_?\w+)?|drop_?(rate|prob))|p_?drop|drop",
    "optimizer": r"opt(im(i[sz]er)?)?(_?(name|type))?",
}


@lru_cache(maxsize=4096)
def role_of(name: str) -> str | None:
    """Which of lr, batch, momentum, dropout and optimizer a parameter's name stands for."""
    last_part = re.split(r"[./:]|__", name)[-1]
    words = re.sub(r"[\s-]+", "_", last_part.strip()).lower()
    return next((role for role, usual in _USUAL_NAMES.items() if re.fullmatch(usual, words)), None)
