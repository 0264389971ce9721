"""Records every operator that a model runs, on this thread only."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch.overrides import BaseTorchFunctionMode

from nas_surrogate.features import _compat, operators
from nas_surrogate.features.isolation import PrivateGenerators, compiler_held_back
from nas_surrogate.features.memory import Liveness, Located, WeightCounter
from nas_surrogate.features.operators import Args, OperatorInfo
from nas_surrogate.features.record import Call, Kind
from nas_surrogate.features.shapes import run_on_meta

_DROPOUTS = frozenset(operators.DROPOUTS.split())
_VIEW = torch.ops.aten.view.default
_STORAGE_IDS = itertools.count()
_WEIGHTED = frozenset({"dense_conv", "linear", "embedding", "recurrent"})


class Tracer:
    """Counts operators, and follows which tensors depend on the inputs and through how many layers.

    An operator with a meta tensor among its arguments is run on shapes alone. Any other is run
    for real, so that what a model builds from constants can be read, or kept in a global cache.

    Args:
        inputs: The tensors given to the model.
        on_call: Called with the name, arguments and first output of each operator.
        locate: Names the layer that is running.

    Attributes:
        depth: Most weighted layers between an input and any tensor.
        liveness: When each activation is needed.
        weights: The constants that the work on the inputs has read.
        first_conv_input: The batch size and the sample's shape that the first convolution saw.
    """

    def __init__(
        self,
        inputs: Iterable[Tensor],
        on_call: Callable[[str, Args, Tensor], None] | None = None,
        locate: Callable[[], str] | None = None,
    ) -> None:
        self._mode = _compat.DispatchMode(self._dispatch)
        self.depth = 0
        located = _located(inputs)
        self.liveness = Liveness(located, locate)
        self.weights = WeightCounter()
        self.first_conv_input: tuple[int, tuple[int, ...]] | None = None
        self._on_call = on_call
        self._calls: list[tuple[Call, torch.Size]] = []
        self._generators = PrivateGenerators()
        # By storage, so that writing to a view reaches its base. Constants have no entry.
        self._depths = {storage: 0 for storage, _ in located}
        # By a constant's storage, the places in `_calls` of the costly calls that went into it.
        self._origins: dict[int, set[int]] = {}
        self._uncounted: dict[int, str] = {}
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
            # It does nothing, but under it transformer layers avoid their opaque fused kernels.
            BaseTorchFunctionMode() if real else contextlib.nullcontext(),
            self._mode,
        ):
            try:
                yield
            except RuntimeError as error:
                # TorchScript drops the type and the message of an error raised in Python.
                if self._error is not None and "TorchScript" in str(error):
                    raise self._error from error
                raise

    @property
    def uncounted(self) -> tuple[str, ...]:
        """Names of the operators that have no rule."""
        return tuple(sorted(set(self._uncounted.values())))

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
            self._record(operator, args, _located(inputs), _located(outputs))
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
                return written[0] if operator.returns_argument else output
            return run_on_meta(func, operator, args, kwargs)
        if not operator.is_random:
            return func(*args, **kwargs)
        if operator.role == "attention":
            # Its dropout would draw from the global generator, and changes no shape.
            args = [0.0 if isinstance(arg, float) else arg for arg in args]
        return self._generators.run(func, args, kwargs)

    def _record(
        self, operator: OperatorInfo, args: Args, inputs: list[Located], outputs: list[Located]
    ) -> None:
        if outputs and self._on_call is not None:
            self._on_call(operator.name, args, outputs[0][1])
        if operator.role == "factory":
            depth = self._depth_of_new(operator, outputs[0][1])
            self._mark(outputs, depth)
            if depth >= 0:
                self.liveness.add(operator, args, [], outputs)
            return
        data: list[Located] = []
        constants: list[Located] = []
        origins: set[int] = set()
        depth = -1
        for one in inputs:
            if one[0] in self._depths:
                data.append(one)
                depth = max(depth, self._depths[one[0]])
            else:
                constants.append(one)
                if self._origins:
                    origins.update(self._origins.get(one[0], ()))
        if data:
            self.liveness.add(operator, args, data, outputs)
        if operator.role != "free" and not _changes_nothing(operator, inputs, outputs):
            call = self._describe(operator, args, inputs, data, outputs)
            if call.kind == "other":
                self._uncounted[len(self._calls)] = operator.name
            if not data:
                if call.macs or call.kind == "other":
                    origins.add(len(self._calls))
                call = call._replace(kind="constant")
            elif call.kind == "linear" or operator.role in _WEIGHTED:
                depth += operators.n_recurrent_layers(args) if call.kind == "recurrent" else 1
                if operator.role in _WEIGHTED:
                    self._forget_work(origins)
            if data and constants and outputs:
                self.weights.add(operator.name, call.kind, data[0][0], constants, outputs[0])
            self._calls.append((call, outputs[0][1].shape if outputs else torch.Size()))
        if origins and not data:
            self._origins.update((storage, origins) for storage, _ in outputs)
        self._mark(outputs, depth)

    def _describe(
        self,
        operator: OperatorInfo,
        args: Args,
        inputs: list[Located],
        data: list[Located],
        outputs: list[Located],
    ) -> Call:
        """The call's kind and counts. ``data`` are the inputs that depend on the model's."""
        n_in, n_out = _n_elements(data), _n_elements(outputs)
        n_weights = _n_elements(inputs) - n_in
        kind = cast(Kind, operator.role)
        if kind == "matmul" and any(tensor.layout != torch.strided for _, tensor in inputs):
            return Call("other", operator.name, 0, n_in, n_out, n_weights)
        macs = operator.macs(operator.name, args, outputs[0][1]) if operator.macs else 0
        conv = None
        if kind == "dense_conv":
            kind, conv = operators.describe_convolution(operator.name, args, outputs[0][1])
            if data and self.first_conv_input is None:
                shape, n_dims = tuple(args[0].shape), len(conv.kernel) + 1
                self.first_conv_input = math.prod(shape[:-n_dims]), shape[-n_dims:]
        elif kind == "matmul" and any(storage not in self._depths for storage, _ in inputs[-2:]):
            kind = "linear"
        elif operator.is_view:
            n_in = min(n_in, n_out)
        return Call(kind, operator.name, macs, n_in, n_out, n_weights, conv)

    def _forget_work(self, origins: set[int]) -> None:
        """These calls only made a layer's weight, as a spectral norm does. An export stores it."""
        for index in origins:
            call, shape = self._calls[index]
            self._calls[index] = call._replace(macs=0), shape
            self._uncounted.pop(index, None)

    def _depth_of_new(self, operator: OperatorInfo, tensor: Tensor) -> int:
        if operator.is_random:
            return 0
        # After a detour through numpy the data comes back as what looks like a new constant.
        is_data = operator.name == "lift_fresh" and tensor.dim() > 1 and tensor.is_floating_point()
        return self.depth if is_data else -1

    def _mark(self, outputs: list[Located], depth: int) -> None:
        self.depth = max(self.depth, depth)
        for storage, _ in outputs:
            if depth < 0:
                self._depths.pop(storage, None)
            else:
                self._depths[storage] = depth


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


def _located(tensors: Iterable[Tensor]) -> list[Located]:
    return [(storage_id(tensor), tensor) for tensor in tensors]


def _changes_nothing(operator: OperatorInfo, inputs: list[Located], outputs: list[Located]) -> bool:
    return operator.name == "slice" and inputs[0][1].shape == outputs[0][1].shape


def _n_elements(tensors: list[Located]) -> int:
    return sum([tensor.numel() for _, tensor in tensors])
