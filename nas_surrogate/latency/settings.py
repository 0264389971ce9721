"""What a timing was made with: a latency means nothing without it."""

from __future__ import annotations

import dataclasses
import functools
import os
import platform
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from nas_surrogate._internal.checks import check_choice, check_count, check_record, check_text
from nas_surrogate._internal.imports import import_extra
from nas_surrogate._internal.legacy import former_names

__getattr__ = former_names(__name__)

# From a model and an example input to ms.
Timer = Callable[[Any, Any], float]

CPU = "CPUExecutionProvider"
# In place of a provider, for timings from the user's own function.
TIMER = "timer"
PRECISIONS = ("fp32", "int8")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TimingSettings:
    """How models were run. ``None`` stands for unknown, as for timings made elsewhere.

    Attributes:
        machine: The processor's name, and the GPU's if the provider runs on one.
        runtime: The inference runtime and its version.
        provider: ONNX Runtime's execution provider, or ``"timer"`` for the user's own timer.
        threads: Threads within one operator.
        batch_size: Samples in one run. A latency is that of the whole batch.
        precision: ``"fp32"`` or ``"int8"``.
    """

    machine: str | None = None
    runtime: str | None = None
    provider: str | None = None
    threads: int | None = None
    batch_size: int | None = None
    precision: str | None = None

    def __post_init__(self) -> None:
        for name, value in self._known().items():
            if name in ("threads", "batch_size"):
                object.__setattr__(self, name, check_count(name, value))
            elif name == "precision":
                check_choice(name, value, PRECISIONS)
            else:
                check_text(name, value)

    @classmethod
    def here(
        cls, *, provider: str = CPU, threads: int = 1, batch_size: int = 1, precision: str = "fp32"
    ) -> TimingSettings:
        """The settings of a measurement on this machine. Raises if they cannot be met."""
        runtime = import_runtime()
        provider = _find_provider(provider, runtime.get_available_providers())
        n_cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        if check_count("threads", threads) > n_cores:
            warnings.warn(
                f"threads is {threads}, but this process may use {n_cores} of the machine's "
                "cores, so timings will be too high. Lower threads.",
                stacklevel=3,
            )
        return cls(
            machine=machine_name(provider),
            runtime=f"onnxruntime {runtime.__version__}",
            provider=provider,
            threads=threads,
            batch_size=check_count("batch_size", batch_size),
            precision=check_choice("precision", precision, PRECISIONS),
        )

    @classmethod
    def from_json(cls, record: Any) -> TimingSettings:
        """The inverse of ``dataclasses.asdict``."""
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**check_record("settings", record, required=(), optional=names))

    def differences(self, other: TimingSettings) -> list[str]:
        """Each setting that both know and that differs, in words."""
        theirs = other._known()
        different = ((k, v) for k, v in self._known().items() if theirs.get(k, v) != v)
        return [f"{name} {value!r}, not {theirs[name]!r}" for name, value in different]

    def filled_from(self, other: TimingSettings) -> TimingSettings:
        """These settings, and the other's where these are unknown."""
        return dataclasses.replace(other, **self._known())

    def _known(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if v is not None}

    def __str__(self) -> str:
        return ", ".join(f"{k} {v}" for k, v in self._known().items()) or "unknown settings"


def import_runtime() -> ModuleType:
    """ONNX Runtime, by way of the timer, which turns its telemetry off first."""
    import_extra("nas_surrogate.latency.time_probes", extra="latency")
    return import_extra("onnxruntime", extra="latency")


def is_nvidia(provider: str | None) -> bool:
    """Whether the provider, however it is spelled, runs on an NVIDIA GPU."""
    return (provider or "").lower().startswith(("cuda", "tensorrt"))


def current_gpu(provider: str | None) -> tuple[int, str]:
    """The number and the name of the GPU that the provider is to use, which is torch's."""
    if is_nvidia(provider):
        import torch

        if torch.cuda.is_available():
            return torch.cuda.current_device(), torch.cuda.get_device_name()
    return 0, ""


def machine_name(provider: str | None = None) -> str:
    """What the provider runs on here. Not the host's name, which changes with every container."""
    return " with ".join(filter(None, [_processor_name(), current_gpu(provider)[1]]))


@functools.cache
def _processor_name() -> str:
    name = platform.processor()
    with suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            name = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        else:
            lines = Path("/proc/cpuinfo").read_text().splitlines()
            pairs = (line.partition(":") for line in reversed(lines))
            info = {key.strip(): value.strip() for key, _, value in pairs}
            # Virtual machines give one name to several generations, which the numbers tell apart.
            keys = ("model name", "Model", "cpu family", "model", "CPU part")
            name = " ".join(info[key] for key in keys if key in info)
    return f"{name.strip()} ({platform.machine()})".strip()


def check_timer(timer: object) -> None:
    """Raise unless ``timer`` is a function or None."""
    if timer is not None and not callable(timer):
        raise TypeError(f"timer must be a function of a model and an input, but got {timer!r}.")


def _find_provider(name: str, available: list[str]) -> str:
    wanted = check_text("provider", name).lower().removesuffix("executionprovider")
    for provider in available:
        if provider.lower().removesuffix("executionprovider") == wanted:
            return provider
    raise ValueError(
        f"The execution provider {name!r} is not installed. Choose one of {', '.join(available)}, "
        "or change to the build that has it, as two cannot share an environment. For CUDA: "
        "pip uninstall onnxruntime, then pip install onnxruntime-gpu."
    )
