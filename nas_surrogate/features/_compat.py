"""Every private name of torch that we use."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils import _python_dispatch

# What `torch.compile` leaves on a module and on a function.
COMPILED_CALL = "_compiled_call_impl"
UNCOMPILED_FUNCTION = "_torchdynamo_orig_callable"
# What FSDP leaves on the parameter that holds its shard.
FLAT_PARAMETER = "_is_flat_param"
# What all batch and instance normalisations derive from.
NORM_BASE = nn.modules.batchnorm._NormBase

# Torch numbers hooks from 0 with a counter that is not safe between threads.
_HOOK_ID = -1


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A re-entrant context in which this thread's operators go to ``handler(op, args, kwargs)``."""

    supports_higher_order_operators = True

    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Torch's own guard imports the compiler, which takes seconds. Ours follows the class.
        return False

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(op, args, kwargs or {})

    # The inherited ones also set process-wide flags, which race between threads.
    def __enter__(self) -> None:
        _python_dispatch._push_mode(self)

    def __exit__(self, *_: object) -> None:
        _python_dispatch._pop_mode()


# Where a model calls compiled code, the compiler must leave the handler and its callees alone.
_frames: Any = torch._C._dynamo.eval_frame
_frames.set_code_exec_strategy(
    DispatchMode.__torch_dispatch__.__code__,
    _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP),
)


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    """A context in which ``linear``, ``lstm`` and attention arrive whole, alike on every device."""
    # Inference mode does so too, but a tensor that a model caches in it can never be trained with.
    return torch._C._AutoDispatchBelowAutograd()


def decomposition(op: Any) -> Callable[..., Any]:
    """The function that runs a composite operator as its parts."""
    # The public method prefers Python decompositions, which exist only once the compiler is loaded.
    return functools.partial(op._op_dk, torch.DispatchKey.CompositeImplicitAutograd)


def schema(op: Any) -> torch.FunctionSchema:
    """The arguments and results of an operator overload."""
    return op._schema


def add_hook(module: nn.Module, hook: Callable[..., None], *, before: bool = False) -> None:
    """Add a forward hook for good, to a script module too: Python callers do run those."""
    name = "_forward_pre_hooks" if before else "_forward_hooks"
    if isinstance(module, torch.jit.ScriptModule):
        # A new table, since the copy of a script module may share the original's.
        vars(module)[name] = collections.OrderedDict({_HOOK_ID: hook})
    else:
        getattr(module, name)[_HOOK_ID] = hook


def members(module: nn.Module) -> tuple[list[nn.Module], list[nn.Parameter]]:
    """A module's children and its own parameters, several times quicker than by its methods."""
    return (
        [child for _, child in module._modules.items() if child is not None],
        [tensor for _, tensor in module._parameters.items() if tensor is not None],
    )


def original_class_name(module: Any) -> list[str]:
    """The parts of the qualified name of the class that a script module was compiled from."""
    parts = module._c._type().qualified_name().split(".")[1:]
    return [part for part in parts if not part.startswith("___torch_mangle")]


def compiles_under_modes() -> bool:
    """Whether ``torch.compile`` would act inside a dispatch mode, as it does before torch 2.14.

    Torch 2.9 and 2.10 compile there, and 2.11 never again compiles a function that it met there.
    """
    # Nothing is compiled before this import, which takes seconds.
    return "torch._dynamo" in sys.modules and torch.__version__ < "2.14"


def silence_tracing_exporter() -> None:
    """Stop the ONNX export in progress from printing its graph on failure, as it does from C++."""
    torch._C._jit_set_onnx_log_enabled(False)
