"""The usual names of parameters, metrics and columns, whatever their case and punctuation."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Literal, TypeAlias

Direction: TypeAlias = Literal["maximize", "minimize"]
State: TypeAlias = Literal["complete", "pruned", "failed", "running"]

# Matching


def find_name(names: Iterable[Hashable], *wanted: str) -> str | None:
    """The spelling among ``names``, or a table's columns, of the first of ``wanted`` that is there.

    Letter case, accents, spaces, underscores and other punctuation are ignored.

    Raises:
        ValueError: If several names match one and none is spelled exactly like it.

    Example:
        >>> find_name(["Run ID", "lr"], "trial", "run_id")
        'Run ID'
    """
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys(map(str, names)):
        spellings.setdefault(_key(name), []).append(name)
    for name in wanted:
        matches = spellings.get(_key(name), ())
        if name in matches:
            return name
        if len(matches) > 1:
            raise ValueError(f"The columns {matches} could each be {name!r}. Rename all but one.")
        if matches:
            return matches[0]
    return None


def named_column(names: Iterable[Hashable], option: str, name: str) -> str:
    """The column that an option names, with or without the prefix of its group."""
    names = list(names)
    bare = re.sub(rf"^(?:(?:params|user_attrs)[_.]|{PARAMS_GROUP.pattern})", "", name)
    column = find_name(names, name, f"params.{name}", bare)
    if column is None:
        hint = " Give each name separately, with no commas." if "," in name else ""
        raise ValueError(f"{option} names {name!r}, but the columns are {listing(names)}.{hint}")
    return column


def listing(values: Sequence[object], limit: int = 30) -> str:
    """Some values for a message."""
    more = f" and {len(values) - limit} more" if len(values) > limit else ""
    return ", ".join(map(str, values[:limit])) + more


def words_in_order(name: str) -> list[str]:
    """The words of a name in lower case and without accents, each with the digits after it."""
    return re.findall(r"[^\W\d_]+\d*", _snake_case(name))


def words_of(name: str) -> set[str]:
    """The words of a name, with and without their digits."""
    return {form for word in words_in_order(name) for form in (word, word.rstrip("0123456789"))}


@lru_cache(maxsize=2**14)
def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", name).casefold())


@lru_cache(maxsize=2**14)
def _snake_case(name: str) -> str:
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    # Humps part words, but not those of mAP and IoU.
    plain = re.sub(r"(?<![A-Za-z])(m?IoU|mAP)(?![a-z])", lambda match: match[0].lower(), plain)
    plain = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", plain).strip("_").lower()
    return re.sub(r"(?<![a-z])(train|val|valid|test|eval)(?=acc|auc|loss|err|f1)", r"\1_", plain)


# Hyperparameters

PARAMS_GROUP = re.compile(r"(params|parameters|hparams|hyperparameters|config)[./]", re.IGNORECASE)
ADAPTIVE_OPTIMIZER = re.compile("adam|rmsprop|lamb|lion|adabelief|adafactor", re.IGNORECASE)

_ROLES = {
    "lr": r"(\w+_)?(lr|learn(ing)?_?rate)(_init(ial)?|_0)?|lr0|eta0?",
    "batch": r"(\w*train(ing)?_|mini_?)?(batch(_?size)?|bsz?)",
    "momentum": r"(sgd_)?mom(entum)?",
    "dropout": r"(\w+_)?(drop_?out\w*|drop_?(rate|prob))|(p_?)?drop",
    "optimizer": r"opt(im(i[sz]er)?)?(_?(name|type))?",
    "weight_decay": r"(\w+_)?weight_?decay|wd|l2(_?(reg|penalty))?",
    "epochs": r"((n|nb|num|max|total|run|train|training)_?)+epochs?|epochs",
}
_FURTHER_ROLES = {
    "beta": r"(adam_)?b(eta)?_?[12]",
    "epsilon": r"(adam_)?eps(ilon)?",
    "l1": r"l1(_(reg|penalty|weight|lambda|coef))?",
    "warmup": r"(\w+_)?warm_?up(_(steps|epochs|ratio|frac|fraction|iters|proportion))?",
    "annealing": r"(lr_)?sched(ule|uler)?(_(name|type))?",
    "norm": r"((use|has|with)_)?(bn|(batch|layer)_?norm)",
    "depth": r"(\w+_)?(depth|(n|num)_?\w*(layers?|blocks?|convs?|cells|stages)|layers|blocks)",
    "width": r"(\w+_)?(width|units|filters|channels|neurons|hidden|hid|dim|d_model|d_ff|params"
    r"|(hidden|embedding|embed|layer|fc)_size)(_?l?\d+|_(size|dim|mult|multiplier))?",
}
ROLES = (*_ROLES, *_FURTHER_ROLES)
# Words that make another quantity of a name, wherever they stand in it: scheduler_min_lr is a
# floor, use_dropout a switch, and freeze_layers and beam_width say nothing of a model's size.
_OTHER_QUANTITY = {"log", "min", "minimum", "end", "no", "keep", "retain", "seed", "schedule"}
_SWITCHES = {"use", "has", "is", "with", "enable", "apply", "auto", "scale", "reduce"}
_NO_SIZE = {
    *("freeze", "frozen", "freezed", "unfreeze", "unfrozen", "trainable", "tuned", "finetune"),
    *("reinit", "skip", "drop", "dropout", "stochastic", "prune", "pruned", "checkpoint", "beam"),
    *("bit", "image", "img", "input", "crop", "kernel", "window", "search", "queue"),
}
_NOT_OF_ROLE = {
    "lr": _SWITCHES | {"final", "last", "warmup", "warm", "decay", "step", "lower"},
    "dropout": _SWITCHES | {"count", "type", "layers", "mode", "position", "epoch", "samples"},
    "weight_decay": _SWITCHES | {"final"},
    "depth": _NO_SIZE | _SWITCHES,
    "width": _NO_SIZE | _SWITCHES,
}


def _role_among(roles: Mapping[str, str], text: str) -> str | None:
    name = re.sub("^(params|user_attrs)_", "", _snake_case(text))
    role = next((role for role, usual in roles.items() if re.fullmatch(usual, name)), None)
    if role in _NOT_OF_ROLE and words_of(name) & (_OTHER_QUANTITY | _NOT_OF_ROLE[role]):
        return None
    return role


@lru_cache(maxsize=4096)
def role_of(name: str) -> str | None:
    """Which usual hyperparameter a name stands for, if any.

    Returns:
        ``"lr"``, ``"batch"``, ``"momentum"``, ``"dropout"``, ``"optimizer"``, ``"weight_decay"``,
        ``"epochs"`` for the length of a run, or None.

    Example:
        >>> [role_of(name) for name in ("optimizer.learningRate", "Max Epochs", "lr_decay")]
        ['lr', 'epochs', None]
    """
    parts = re.split(r"[./:]|__", name)
    # The last part alone may say too little, as in optimizer.name.
    return _role_among(_ROLES, parts[-1]) or _role_among(_ROLES, "_".join(parts[-2:]))


@lru_cache(maxsize=4096)
def effect_of(name: str) -> str | None:
    """As :func:`role_of`, but with the further roles in ``ROLES``, which only the prior reads.

    Example:
        >>> [effect_of(name) for name in ("model.numFilters", "warmup_steps", "n_heads")]
        ['width', 'warmup', None]
    """
    return role_of(name) or _role_among(_FURTHER_ROLES, re.split(r"[./:]|__", name)[-1])


def name_for(role: str, names: Iterable[str], preferred: Container[str] = ()) -> str | None:
    """The one of ``names`` with this role. ``learning_rate`` comes before ``backbone_lr``.

    Only the role's very name comes before those in ``preferred``.
    """

    def rank(name: str) -> tuple[bool, ...]:
        is_qualified = role_of("_".join(words_in_order(name)[1:])) == role
        return name != role, name not in preferred, is_qualified

    return min((name for name in names if role_of(name) == role), key=rank, default=None)


# Counts of a model

COUNT_NAMES = {"nn_total_params": ["params", "n_params", "num_params"], "true_macs": ["macs"]}
SHAPE_NAMES = ["channels", "height", "width"]

_COUNTS = {"true_macs": "macs|madds", "nn_flops": "flops", "nn_total_params": "params?|parameters"}
_SCALES = {"k": 1e3, "m": 1e6, "million": 1e6, "millions": 1e6, "g": 1e9, "b": 1e9}
_FILLERS = {"n", "num", "total", "count", "infer", "model", "computed", "nn", "true", "in", "of"}


def count_of(name: str) -> tuple[str, float | None] | None:
    """The count that a name stands for, by LEMUR's name, and its unit if the name gives one.

    Example:
        >>> count_of("GMACs"), count_of("num_params")
        (('true_macs', 1000000000.0), ('nn_total_params', None))
    """
    text = "_".join(word for word in words_in_order(name.lower()) if word not in _FILLERS)
    for count, spellings in _COUNTS.items():
        if match := re.fullmatch(rf"([kmg])?_?(?:{spellings})(?:_({'|'.join(_SCALES)}))?", text):
            return count, _SCALES.get(match[1] or match[2])
    return None


# Metrics

LATENCY = "latency_ms"
LATENCY_WORDS = {"latency", "latencies", "lat"}
MS_NAMES = [LATENCY, "ms", "time_ms", "median_ms", "mean_ms", "milliseconds"]
RISING = ["accuracy", "acc", "top1", "auc", "auroc", "f1", "iou", "miou", "reward", "score"]
RISING += ["map", "top5", "recall", "dice", "bleu", "rouge", "psnr", "ssim", "likelihood"]
FALLING = ["loss", "error", "err", "mse", "rmse", "mae", "perplexity", "ppl"]
FALLING += ["nll", "logloss", "wer", "cer"]
HELD_OUT = ["val", "valid", "validation", "eval"]
_COSTS = {*LATENCY_WORDS, "time", "duration", "seconds", "runtime", "energy", "memory", "cost"}
_COSTS |= {"params", "parameters", "macs", "flops"}


_NEGATIONS = {"neg", "negative", "negated", "minus"}
_PLAIN_WORDS = {*HELD_OUT, *_NEGATIONS, "test", "train", "mean", "avg", "cv", "final", "metrics"}
_PLAIN_WORDS |= {"r", "r2"}
_CHANGES = {"drop", "gap", "delta", "diff", "change", "degradation", "reduction", "improvement"}
_SPREADS = {"std", "sd", "stdev", "stddev", "stderr", "sem", "var", "variance", "iqr", "jitter"}
_NOT_A_TIME = {"log", "ratio", "relative", "normalized", "normalised", "rank", "throughput"}
MS_PER_UNIT = {
    **dict.fromkeys(("ms", "msec", "msecs", "millis", "millisecond", "milliseconds"), 1.0),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1e3),
    **dict.fromkeys(("us", "\N{GREEK SMALL LETTER MU}s", "usec", "micros", "microseconds"), 1e-3),
    **dict.fromkeys(("ns", "nsec", "nanos", "nanoseconds"), 1e-6),
}


def direction_of(name: str) -> Direction | None:
    """Which way a value of this name is better, if the name tells.

    Example:
        >>> [direction_of(name) for name in ("val_mAP", "top1_error", "neg_loss", "brier_score")]
        ['maximize', 'minimize', 'maximize', None]
    """
    words = words_of(name)
    rising, falls = words & {*RISING}, bool(words & {*FALLING})
    # Only a plain score is known to rise, unlike Brier's. A change in a metric may go either way.
    if rising == {"score"} and words - {"score"} - _PLAIN_WORDS:
        rising = set()
    if words & _CHANGES or (not rising and "score" in words and not falls):
        return None
    # A top-1 error is an error.
    if (falls and rising - {"top1", "top5"}) or not (rising or falls or words & _COSTS):
        return None
    is_negated = name.startswith("-") or bool(words & _NEGATIONS and "false" not in words)
    return "maximize" if (bool(rising) and not falls) != is_negated else "minimize"


def is_metric_name(name: str) -> bool:
    """Whether a name is that of a score or a loss, and not a setting such as ``loss_scale``."""
    return bool(words_of(name) & {*RISING, *FALLING}) and is_outcome_name(name)


def is_latency_name(name: str) -> bool:
    """Whether a name is that of a latency, and not of a rate such as ``images_per_ms``."""
    words = words_in_order(name)
    if not words or {*words} & {*_NOT_A_TIME, *_NEGATIONS, *RISING, *FALLING}:
        return False
    ends_in_ms = MS_PER_UNIT.get(words[-1]) == 1 and words[-2:-1] != ["per"]
    return ends_in_ms or words[:2] == ["ms", "per"] or bool(words_of(name) & LATENCY_WORDS)


def is_spread_name(name: str) -> bool:
    """Whether a name is that of a measurement's scatter, such as ``std_ms``."""
    return bool(words_of(name) & _SPREADS)


# Columns of a log. In each list the likeliest name comes first.

RUN_NAMES = ["run_id", "run", "trial_id", "trial", "trial_number", "run_name", "config_id"]
RUN_NAMES += ["config", "number", "id"]
EPOCH_NAMES = ["epoch", "epoch_number", "epoch_num", "epoch_idx", "epoch_index", "current_epoch"]
EPOCH_NAMES += ["epoch_id", "training_iteration"]
STEP_NAMES = [*EPOCH_NAMES, "step", "iteration", "global_step"]
VALUE_NAMES = [
    f"{split}_{metric}"
    for splits in (HELD_OUT, [""], ["test"])
    for metric in RISING + FALLING
    for split in splits
] + ["value", "values", "curve"]
SECONDS_NAMES = ["seconds", "duration_s", "duration", "elapsed_s", "elapsed", "elapsed_time"]
SECONDS_NAMES += ["time_s", "time_total_s", "runtime", "wall_s", "cpu_s", "epoch_time"]
SECONDS_NAMES += ["epoch_seconds"]
START_NAMES = ["start_time", "datetime_start", "started", "started_at", "start", "start_date"]
START_NAMES += ["created", "created_at", "creation_time", "timestamp", "wall_time", "date"]
STATE_NAMES = ["state", "status", "trial_state", "trial_status", "run_state", "run_status"]
TASK_NAMES = ["dataset", "dataset_name", "task", "task_name"]
MODEL_NAMES = ["architecture", "arch", "arch_id", "architecture_id", "arch_str", "model"]
MODEL_NAMES += ["model_name", "model_id", "network"]
FAMILY_NAMES = ["family", "model_family", "arch_family"]
MACHINE_NAMES = ["machine", "device", "device_name", "hardware"]
DEVICE_NAMES = [*MACHINE_NAMES, "setup", "platform", "backend"]

# Identifiers and outcomes, which say nothing about a model that has not been run

_IDENTIFIER_WORDS = {"id", "uid", "uuid", "run", "trial", "index", "idx", "unnamed", "seed", "hash"}
_ID_NAMES = [*RUN_NAMES, "fold", "repetition", "rep", "row", "row_number", "level_0", "pid"]
_OUTCOME_WORDS = {
    *("final", "best", "last", "rank", "result", "objective", "state", "status", "complete"),
    *("completed", "finished", "pruned", "stopped", "diverged", "failed", "duration", "time"),
    *("seconds", "elapsed", "runtime", "timestamp", "date", "datetime", "created", "trained"),
    *("ranks", "ranking"),
}
_ENDING_NAMES = ["outcome", "success", "is_success", "succeeded", "crashed", "is_crashed"]
_MEASURE_WORDS = {
    *(*RISING, *FALLING, *HELD_OUT, *LATENCY_WORDS, "test", "value", "values", "metric"),
    *("metrics", "p50", "p90", "p95", "p99", "ms", "sec", "secs", "minutes", "hours", "fps"),
    "throughput",
    *("energy", "stdev", "stddev", "stderr", "reported", "predicted", "forecast", "intermediate"),
}
# They make a setting of a name that would be an outcome, as in loss_scale, lora_rank or val_split.
_SETTING_WORDS = {
    *("weight", "scale", "threshold", "split", "size", "lr", "channels", "dim", "steps", "layer"),
    *("layers", "units", "decay", "clip", "coef", "lora", "hidden", "alpha", "beta", "lambda"),
    *("gamma", "margin", "fn", "dropout", "width", "depth", "filters", "activation", "fraction"),
    *("interval", "freq", "every", "patience", "smoothing", "init", "kernel", "stride", "batch"),
    *("t", "th", "thr", "thres", "thresh", "coeff", "factor", "gain", "feature"),
}
_INPUT_WORDS = {"x", "param", "momentum", "params", "macs", "flops", "gmacs", "gflops", "mflops"}
_TIME_WORDS = {*LATENCY_WORDS, "ms", "sec", "seconds", "duration"}


def is_identifier_name(name: str) -> bool:
    """Whether a column of this name numbers or names the rows, as ``trial_id`` and ``seed`` do."""
    words = words_of(name)
    is_worded = bool(words & _IDENTIFIER_WORDS and not words & _SETTING_WORDS)
    return is_worded or find_name([name], *_ID_NAMES) is not None


def is_outcome_name(name: str, *, is_numeric: bool = True) -> bool:
    """Whether a column of this name is known only after a run, as ``fps`` and ``status`` are."""
    words = words_of(name)
    if words & _SETTING_WORDS:
        # Despite the setting in it, batch_loss is a measurement. feature_map is none.
        ends_in_a_measure = words_in_order(name)[-1] in {*RISING, *FALLING, "time"} - {"map"}
        if not (ends_in_a_measure or words & _TIME_WORDS):
            return False
    if words & _OUTCOME_WORDS or find_name([name], *_ENDING_NAMES):
        return True
    # As text, "loss" is the choice of a loss function.
    return is_numeric and bool(words & _MEASURE_WORDS or find_name([name], *SECONDS_NAMES, "std"))


def is_input_name(name: str) -> bool:
    """Whether a name is surely that of a setting or a count, however well it explains a result."""
    return bool(words_of(name) & (_SETTING_WORDS | _INPUT_WORDS))


# States

_STATES: dict[State, str] = {
    "complete": "completed?|finished|succe(ss|ssful|eded)|done|ok|terminated|converged|trained",
    "pruned": "pruned|(early)?stop(ped)?|killed|(user|sys)?cancell?ed|rejected|timed?out|aborted",
    "failed": "fail(ed|ure)?|error(ed)?|crash(ed)?|oom|diverged",
    "running": "running|waiting|pending|queued|paused|scheduled",
}


def state_of(word: object) -> State | None:
    """The state that a word such as ``EARLY_STOPPED`` stands for, if it is a known one."""
    key = _key(str(word)).removeprefix("trialstate")
    return next((state for state, words in _STATES.items() if re.fullmatch(words, key)), None)
