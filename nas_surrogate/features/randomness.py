"""Keeps a model's random draws away from the generators that training uses."""

from __future__ import annotations

import contextlib
import functools
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from nas_surrogate.features.operators import Args


class PrivateGenerators:
    """Runs torch's random operators on generators of its own, one for each device.

    Saving and restoring the global generator instead would rewind other threads' draws.
    """

    def __init__(self) -> None:
        self._generators: dict[torch.device, torch.Generator] = {}

    def run(self, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        """Call a random operator, with a private generator if it can take one."""
        seeded = _seeded_overload(func)
        if seeded is None:
            return func(*args, **kwargs)
        devices = (arg.device for arg in args if isinstance(arg, torch.Tensor))
        device = torch.device(kwargs.get("device") or next(devices, "cpu"))
        if device.type == "meta":
            return func(*args, **kwargs)
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(0)
        named = dict(zip((a.name for a in func._schema.arguments), args, strict=False))
        return seeded(**{**named, **kwargs, "generator": self._generators[device]})


@functools.cache
def _seeded_overload(func: Any) -> Any:
    """Find the overload with the same arguments as ``func`` and a generator."""

    def signature(overload: Any) -> dict[str, str]:
        return {argument.name: str(argument.type) for argument in overload._schema.arguments}

    wanted = {**signature(func), "generator": "Optional[Generator]"}
    packet = func.overloadpacket
    overloads = (getattr(packet, name) for name in packet.overloads())
    return next((overload for overload in overloads if signature(overload) == wanted), None)


@contextlib.contextmanager
def restore_global_generators() -> Iterator[None]:
    """Undo draws from ``random`` and ``numpy.random``, and reseeding, which cannot be redirected.

    With other threads alive this does nothing, as it could make them repeat their draws.
    """
    if threading.active_count() > 1:
        yield
        return
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    numpy_state = np.random.get_state(legacy=False)
    # Asking any sooner would start CUDA, which takes seconds and rules out a later fork.
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        torch.cuda.set_rng_state_all(cuda_states)
