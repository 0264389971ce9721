"""Records every operator that a model runs, on this thread only."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nas_surrogate.features import _compat, operators
from nas_surrogate.features.isolation import PrivateGenerators, compiler_held_back
from nas_surrogate.features.operators import Args, OperatorInfo
from nas_surrogate.features.record import Call, Kind
from nas_surrogate.features.shapes import run_on_meta

_DROPOUTS = frozenset(operators.DROPOUTS.split())
_VIEW = torch.ops.aten.view.default
_STORAGE_IDS = itertools.count()
_WEIGHTED = frozenset({"dense_conv", "linear", "embedding"})


class Tracer:
    """Counts operators, and follows which tensors depend on the inputs and through how many layers.

    An operator with a meta tensor among its arguments is run on shapes alone. Any other is run
    for real, so that what a model builds from constants can be read, or kept in a global cache.

    Args:
        inputs: The tensors given to the model.
        on_call: Called with the name, arguments and first output of each operator.

    Attributes:
        depth: Most weighted layers between an input and any tensor.
        uncounted: Names of the operators that have no rule.
    """

    def __init__(
        self,
        inputs: Iterable[Tensor],
        on_call: Callable[[str, Args, Tensor], None] | None = None,
    ) -> None:
        self._mode = _compat.dispatch_mode(self._dispatch)
        self.depth = 0
        self.uncounted: set[str] = set()
        self._on_call = on_call
        self._calls: list[tuple[Call, torch.Size]] = []
        self._generators = PrivateGenerators()
        # By storage, so that writing to a view reaches its base. Constants have no entry.
        self._depths = {storage_id(tensor): 0 for tensor in inputs}
        # Real tensors whose values are wrong, because a meta tensor was written into them.
        self._stale: set[int] = set()
        self._error: Exception | None = None

    @contextlib.contextmanager
    def recording(self, *, real: bool) -> Iterator[None]:
        """Record the operators in the block. All switches but the first are thread-local."""
        with (
            compiler_held_back() if _compat.compiles_under_modes() else contextlib.nullcontext(),
            torch.no_grad(),
            _compat.below_autograd(),
            torch.jit.optimized_execution(False),
            _NoFusedTransformers() if real else contextlib.nullcontext(),
            self._mode,
        ):
            try:
                yield
            except RuntimeError as error:
                # TorchScript drops the type and the message of an error raised in Python.
                if self._error is not None and "TorchScript" in str(error):
                    raise self._error from error
                raise

    def calls(self, batch_size: int) -> list[Call]:
        """Return the recorded calls, per sample."""
        return [
            call
            if batch_size == 1 or (call.kind == "constant" and batch_size not in shape[:2])
            else call._replace(
                macs=call.macs // batch_size,
                input_elements=call.input_elements // batch_size,
                output_elements=call.output_elements // batch_size,
            )
            for call, shape in self._calls
        ]

    def _dispatch(self, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        operator = operators.describe(func)
        if operator.name == "cond":
            with self._mode:
                return (args[1] if args[0] else args[2])(*args[3])
        if operator.parts is not None:
            with self._mode:
                output = operator.parts(*args, **kwargs)
            if self._on_call is not None and isinstance(output, Tensor):
                # Without arguments, since its parts have already reported any weights.
                self._on_call(operator.name, (), output)
            return output
        inputs = _tensors((*args, *kwargs.values()) if kwargs else args)
        try:
            output = self._run(func, operator, args, kwargs, inputs)
        except Exception as error:
            self._error = error
            raise
        outputs = [output] if isinstance(output, Tensor) else _tensors([output])
        if outputs or operator.role == "other":
            self._record(operator, args, inputs, outputs)
        return output

    def _run(
        self,
        func: Any,
        operator: OperatorInfo,
        args: Args,
        kwargs: dict[str, Any],
        inputs: list[Tensor],
    ) -> Any:
        if operator.name in _DROPOUTS:
            return args[0]
        if operator.is_higher_order:
            return func(*args, **kwargs)
        if operator.is_view:
            if func is _VIEW and args[0].is_meta:
                # Shape rules do not keep strides, so a view that is valid for real may not be here.
                return args[0].reshape(args[1])
            return func(*args, **kwargs)
        if any(t.is_meta or (self._stale and storage_id(t) in self._stale) for t in inputs):
            if operator.is_mutating:
                written = _tensors([kwargs.get("out", args[0])])
                self._stale.update(storage_id(t) for t in written if not t.is_meta)
                output = run_on_meta(func, operator, args, kwargs)
                is_alias = isinstance(output, Tensor) and _compat.signature(func).returns_argument
                return written[0] if is_alias else output
            return run_on_meta(func, operator, args, kwargs)
        if not operator.is_random:
            return func(*args, **kwargs)
        if operator.role == "attention":
            # Its dropout would draw from the global generator, and changes no shape.
            args = [0.0 if isinstance(arg, float) else arg for arg in args]
        return self._generators.run(func, args, kwargs)

    def _record(
        self, operator: OperatorInfo, args: Args, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        depth = -1
        input_elements = weight_elements = 0
        for tensor in inputs:
            known = self._depths.get(storage_id(tensor))
            if known is None:
                weight_elements += tensor.numel()
            else:
                input_elements += tensor.numel()
                depth = max(depth, known)
        if outputs and self._on_call is not None:
            self._on_call(operator.name, args, outputs[0])

        role = operator.role
        if role == "factory":
            self._mark(outputs, self._depth_of_new(operator, outputs[0]))
            return
        output_elements = sum(map(Tensor.numel, outputs))
        if role == "free" or (operator.is_view and _changes_nothing(operator, inputs, outputs)):
            self._mark(outputs, depth)
            return

        kind: Kind = role
        conv = None
        macs = 0
        if role == "other" or (role == "matmul" and any(t.layout != torch.strided for t in inputs)):
            kind = "other"
            self.uncounted.add(operator.name)
        elif operator.macs is not None:
            macs = operator.macs(operator.name, args, outputs[0])
        if role == "dense_conv":
            kind, conv = operators.describe_convolution(operator.name, args, outputs[0])
        elif kind == "matmul" and any(storage_id(t) not in self._depths for t in inputs[-2:]):
            kind = role = "linear"
        elif operator.is_view:
            input_elements = min(input_elements, output_elements)

        if depth < 0:
            kind = "constant"
        elif role in _WEIGHTED:
            depth += 1
        elif role == "recurrent":
            depth += operators.n_recurrent_layers(args)
        self._mark(outputs, depth)
        call = Call(
            kind, operator.name, macs, input_elements, output_elements, weight_elements, conv
        )
        self._calls.append((call, outputs[0].shape if outputs else torch.Size()))

    def _depth_of_new(self, operator: OperatorInfo, tensor: Tensor) -> int:
        if operator.is_random:
            return 0
        # After a detour through numpy the data comes back as what looks like a new constant.
        is_data = operator.name == "lift_fresh" and tensor.dim() > 1 and tensor.is_floating_point()
        return self.depth if is_data else -1

    def _mark(self, outputs: list[Tensor], depth: int) -> None:
        self.depth = max(self.depth, depth)
        for tensor in outputs:
            if depth < 0:
                self._depths.pop(storage_id(tensor), None)
            else:
                self._depths[storage_id(tensor)] = depth


class _NoFusedTransformers(TorchFunctionMode):
    """Does nothing, but transformer layers avoid their opaque fused kernels while it is active."""

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return func(*args, **(kwargs or {}))


def storage_id(tensor: Tensor) -> int:
    """Return a number that a tensor shares with its views."""
    if tensor.layout is not torch.strided:
        return id(tensor)
    # Not its address, which a later tensor may get. Torch keeps one Python object per storage.
    return vars(tensor.untyped_storage()).setdefault("nas_surrogate_id", next(_STORAGE_IDS))


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) in (list, tuple):
            if value and type(value[0]) is not int:
                found += _tensors(value)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def _changes_nothing(operator: OperatorInfo, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    return operator.name == "slice" and inputs[0].shape == outputs[0].shape
