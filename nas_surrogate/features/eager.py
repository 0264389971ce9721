"""Keeps ``torch.compile`` out of a count, on releases of torch that do not do so themselves.

Torch 2.9 and 2.10 compile under the tracer, and 2.11 never again compiles a function that it met
there. The switch is process-wide, so other threads run uncompiled for as long as a count lasts.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

import torch

_IS_NEEDED = torch.__version__ < "2.14"
_lock = threading.Lock()
_switch = contextlib.ExitStack()
_n_counts = 0


@contextlib.contextmanager
def compiler_held_back() -> Iterator[None]:
    """Run compiled functions as plain ones until the last of the threads that count has left."""
    global _n_counts
    # Nothing is compiled before this import, which takes seconds.
    if not _IS_NEEDED or "torch._dynamo" not in sys.modules:
        yield
        return
    with _lock:
        if not _n_counts:
            _switch.enter_context(torch.compiler.set_stance("force_eager"))
        _n_counts += 1
    try:
        yield
    finally:
        with _lock:
            _n_counts -= 1
            if not _n_counts:
                _switch.close()
