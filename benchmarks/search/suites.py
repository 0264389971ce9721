"""The arena's cases, and the peers that each is measured against.

A case is a task's name, and perhaps a variant and a history:

    a@small     only the smallest fifth of the models is allowed
    a@front     the number of parameters is a second objective
    a@random    candidates are drawn at random, in place of TPE's
    a<b         a finished study of b is given as history; see ``history_of`` for other sources
"""

from __future__ import annotations

_PAIRS = [
    ("cnn-cifar10", "cnn-fashion_mnist"),
    ("cnn-fashion_mnist", "cnn-cifar10"),
    ("mixed-sign_digits", "mixed-animal_mnist"),
    ("annealed-sign_digits", "annealed-mnist"),
    ("patch32_GRU64_avg_bs128", "patch32_LSTM128_bs128"),
]
_SIMULATED = ["cnn-cifar10", "cnn-fashion_mnist", "mixed-sign_digits", "annealed-sign_digits"]

SUITES = {
    "curves": [
        *_SIMULATED,
        *("opda_alexnet", "opda_deberta", "lcbench_blood", "metaqnn_cifar10", "resnets_cifar10"),
        *("lstm_ptb", "naap440", "nb201", "patch32_GRU64_avg_bs128"),
    ],
    "architectures": [
        *("cells-cifar100", "cells-imagenet", "cells-cifar100@small"),
        *("channel_resnet", "channel_resnet@small"),
    ],
    "limited": [f"{a}@small" for a in ("cnn-cifar10", "mixed-sign_digits", "metaqnn_cifar10")],
    "front": [f"{a}@front" for a in (_SIMULATED[0], *_SIMULATED[2:], "naap440")],
    "warm": [f"{a}<{b}" for a, b in _PAIRS],
    "misleading": [f"{a}<-{b}" for a, b in _PAIRS],
    "ten": [f"{a}<{b}&~{b}" for a, b in _PAIRS],
    "unrelated": [f"{a}<~{b}" for a, b in _PAIRS],
    "random": [
        f"{a}@random"
        for a in ("lemur5/cifar-100", "lemur50/cifar-100", "cnn-cifar10", "patch32_GRU64_avg_bs128")
    ],
    # Nothing is designed, fitted or tuned on these, or on their search spaces.
    "set-aside": [
        *("alexnet", "mlpf", "mnist_cnn_6hp", "mnist_cnn_4hp"),
        *("vit-animal_mnist", "letters-mnist", "blocks-animal_mnist", "recurrent-mnist"),
    ],
}
PEERS = ("median", "halving", "hyperband")


def peers_of(case: str) -> list[tuple[str, str]]:
    """Each peer and its case, which has no history. The first is what Optuna does by default."""
    target = case.partition("<")[0]
    if target.endswith("@front"):
        return [("tpe", target), ("front-halving", target)]
    is_table = target.startswith(("cells-", "channel_resnet"))
    return [(peer, target) for peer in (("tpe", "evolution") if is_table else PEERS)]


def warm_peers_of(case: str) -> list[tuple[str, str]]:
    """With one related study as history, the first two peers with its best five trials enqueued."""
    is_related = "<" in case and "<-" not in case and "~" not in case
    return [(f"{peer}+top5", case) for peer, _ in peers_of(case)[:2] if is_related]
