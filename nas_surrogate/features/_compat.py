"""Every private name of torch that we use, each with a public way round it.

The public ways are slower, or less well isolated from other threads. Nothing is looked up at
import, and a name that has moved costs one warning.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn

# What `torch.compile` leaves on a module and on a function. Without them, more is copied.
COMPILED_CALL = "_compiled_call_impl"
UNCOMPILED_FUNCTION = "_torchdynamo_orig_callable"

# Torch numbers hooks from 0 with a counter that is not safe between threads.
_HOOK_ID = -1
_missing: set[str] = set()


def _private(path: str, owner: Any = torch) -> Any:
    """A dotted attribute of torch or of one of its objects, or None if it has gone."""
    try:
        return attrgetter(path)(owner)
    except AttributeError:
        if path not in _missing:
            _missing.add(path)
            warnings.warn(
                f"torch {torch.__version__} no longer has {path}, so nas-surrogate goes on without "
                "it, and may be slower or less exact. Upgrade nas-surrogate.",
                RuntimeWarning,
                stacklevel=2,
            )
        return None


def dispatch_mode(handler: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """A re-entrant context in which this thread's operators go to ``handler(op, args, kwargs)``."""
    return _mode_class()(handler)


@functools.cache
def _mode_class() -> Any:
    base = _private("utils._python_dispatch.TorchDispatchMode")
    if base is None:
        from torch.utils.flop_counter import TorchDispatchMode as base
    push = _private("utils._python_dispatch._push_mode")
    pop = _private("utils._python_dispatch._pop_mode")

    class Mode(base):  # type: ignore[misc, valid-type]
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

        if push and pop:
            # The inherited ones also set process-wide flags, which race between threads.
            def __enter__(self) -> None:
                push(self)

            def __exit__(self, *_: object) -> None:
                pop()

    # Where a model calls compiled code, the compiler must leave the handler and its callees alone.
    names = ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP")
    assign, strategy, skip = found = [_private(f"_C._dynamo.eval_frame.{name}") for name in names]
    if all(one is not None for one in found):
        assign(Mode.__torch_dispatch__.__code__, strategy(skip, skip))
    return Mode


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    """A context in which ``linear``, ``lstm`` and attention arrive whole, alike on every device."""
    # Inference mode does so too, but a tensor that a model caches in it can never be trained with.
    return (_private("_C._AutoDispatchBelowAutograd") or torch.inference_mode)()


def decomposition(op: Any) -> Callable[..., Any]:
    """The function that runs a composite operator as its parts."""
    # The public method prefers Python decompositions, which exist only once the compiler is loaded.
    run = _private("_op_dk", op)
    key = torch.DispatchKey.CompositeImplicitAutograd
    return op.decompose if run is None else functools.partial(run, key)


class Signature(NamedTuple):
    """An operator's schema.

    Attributes:
        arguments: The type of each argument, by name and in order.
        reads_tensors: Whether any of them, other than an output, holds tensors.
        is_mutating: Whether it writes to one.
        returns_argument: Whether its result is one.
    """

    arguments: dict[str, str]
    reads_tensors: bool
    is_mutating: bool
    returns_argument: bool


@functools.cache
def signature(op: Any) -> Signature:
    """The schema of an operator overload, or else what its name says."""
    schema = _private("_schema", op)
    if schema is None:
        name, _, overload = op.name().partition(".")
        writes = (name.endswith("_") and not name.endswith("__")) or overload.endswith("out")
        return Signature({}, True, writes, writes)
    return Signature(
        {argument.name: str(argument.type) for argument in schema.arguments},
        any("Tensor" in str(one.type) and not one.is_out for one in schema.arguments),
        schema.is_mutable,
        bool(schema.returns and schema.returns[0].alias_info),
    )


def add_hook(module: nn.Module, hook: Callable[..., None], *, before: bool = False) -> None:
    """Add a forward hook for good, to a script module too: Python callers do run those."""
    name = "_forward_pre_hooks" if before else "_forward_hooks"
    hooks = _private(name, module)
    if isinstance(module, torch.jit.ScriptModule):
        # A new table, since the copy of a script module may share the original's.
        vars(module)[name] = collections.OrderedDict({_HOOK_ID: hook})
    elif hooks is not None:
        hooks[_HOOK_ID] = hook
    else:
        (module.register_forward_pre_hook if before else module.register_forward_hook)(hook)


def members(module: nn.Module) -> tuple[list[nn.Module], list[nn.Parameter]]:
    """A module's children and its own parameters, several times quicker than by its methods."""
    children, parameters = _private("_modules", module), _private("_parameters", module)
    if children is None or parameters is None:
        return list(module.children()), list(module.parameters(recurse=False))
    return (
        [child for _, child in children.items() if child is not None],
        [tensor for _, tensor in parameters.items() if tensor is not None],
    )


def batch_and_instance_norms() -> tuple[type, ...]:
    """The classes that all batch and instance normalisations derive from."""
    base = _private("nn.modules.batchnorm._NormBase")
    if base is not None:
        return (base,)
    return tuple(cls for n, cls in vars(nn).items() if "BatchNorm" in n or "InstanceNorm" in n)


def original_class_name(module: torch.jit.ScriptModule) -> Iterator[str]:
    """Yield the parts of the qualified name of the class that a module was compiled from."""
    script_type = _private("_c._type", module)
    if script_type is None:
        yield from ("torch", "nn", str(module.original_name))
    else:
        parts = script_type().qualified_name().split(".")[1:]
        yield from (part for part in parts if not part.startswith("___torch_mangle"))


def compiles_under_modes() -> bool:
    """Whether ``torch.compile`` would act inside a dispatch mode, as it does before torch 2.14.

    Torch 2.9 and 2.10 compile there, and 2.11 never again compiles a function that it met there.
    """
    # Nothing is compiled before this import, which takes seconds.
    return "torch._dynamo" in sys.modules and torch.__version__ < "2.14"


def silence_tracing_exporter() -> None:
    """Stop the ONNX export in progress from printing its graph on failure, as it does from C++."""
    if (switch := _private("_C._jit_set_onnx_log_enabled")) is not None:
        switch(False)
