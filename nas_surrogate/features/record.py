"""The result of counting a model: plain immutable values that need no torch."""

from __future__ import annotations

import base64
import dataclasses
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from nas_surrogate._internal.checks import check_choice, check_number, check_text

Kind = Literal[
    "dense_conv",
    "pointwise_conv",
    "depthwise_conv",
    "grouped_conv",
    "transposed_conv",
    "linear",
    "matmul",
    "attention",
    "recurrent",
    "embedding",
    "norm",
    "activation",
    "pooling",
    "reduction",
    "elementwise",
    "movement",
    "constant",
    "other",
]

_Value = TypeVar("_Value")

_MODULE_COUNTS = ("conv_count", "depthwise_conv_count", "linear_count", "norm_count")
# The columns that are plain fields, each with its field.
_FIELDS = {"leaf_layers": "layers"} | {
    n: n for n in (*_MODULE_COUNTS, "activation_elements", "depth")
}
_IMAGE = ("channels", "height", "width")
_MAX_UNPACKED_BYTES = 2**24


class Convolution(NamedTuple):
    """The geometry of one convolution. ``output_area`` is the output's size per channel."""

    in_channels: int
    out_channels: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    groups: int
    output_area: int


class Call(NamedTuple):
    """One call of one operator, per sample."""

    kind: Kind
    operator: str
    macs: int = 0
    input_elements: int = 0
    output_elements: int = 0
    weight_elements: int = 0
    conv: Convolution | None = None


class Work(NamedTuple):
    """The totals over all calls of one kind, per sample."""

    n_calls: int = 0
    macs: int = 0
    input_elements: int = 0
    output_elements: int = 0
    weight_elements: int = 0


class StoredWeights(NamedTuple):
    """The constants in an exported model, with batch normalisation folded into convolutions.

    Attributes:
        matrix_elements: The weights of convolutions, linear layers and embeddings.
        channels: Those layers' output channels, each of which has a scale once quantised.
        other_elements: Biases and all other constants, which quantising leaves at 32 bits.
    """

    matrix_elements: int
    channels: int
    other_elements: int


class Step(NamedTuple):
    """One operator on the way from the inputs, with its activations by number.

    Attributes:
        operator: Its name.
        role: Its kind, with ``"dense_conv"`` for any convolution, or ``"view"``.
        reads: The activations that it reads.
        writes: Those that it makes.
        channels: The output channels of a convolution or a matrix product.
        hidden: The elements of a tensor that torch does not show: an input with padding that is
            not TensorFlow's ``SAME``, or attention's scores.
    """

    operator: str
    role: str
    reads: list[int]
    writes: range
    channels: int = 0
    hidden: int = 0


class Graph(NamedTuple):
    """The steps of a forward, from one that writes the inputs to one that reads the results."""

    steps: list[Step]
    sizes: list[int]
    batch_size: int


class _FrozenMapping(Mapping[str, _Value]):
    """A read-only dict that, unlike ``MappingProxyType``, can be pickled and hashed."""

    def __init__(self, items: Mapping[str, _Value]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> _Value:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


@dataclass(frozen=True, kw_only=True)
class Features:
    """What the surrogates know about a model. Work is for one sample, at inference.

    Attributes:
        params: Elements of all parameters, frozen ones too, each tensor counted once.
        macs: Multiply-accumulates of convolutions and matrix products, without bias.
        layers: Number of modules that have no children.
        depth: Most weighted layers (convolution, linear, recurrent, embedding) on any one path.
        uncounted: Names of operators that ran and have no rule, so that ``macs`` may be too low.
        lemur: The seven ``nn_*`` values that the published formulas were fitted on. They follow
            LEMUR's conventions and are not true counts.
        input_shape: Shape of one sample of the first tensor input, if there is one.
        conv_count: Number of ``Conv1d``, ``Conv2d`` and ``Conv3d`` modules.
        depthwise_conv_count: Those of them with one group per input channel.
        linear_count: Number of ``Linear`` modules.
        norm_count: Number of batch, instance, group and layer normalisation modules.
        activation_elements: Elements returned by modules with no children, summed over calls.
        peak_activation_elements: Most elements that are live at once, input and output included,
            with element-wise activations and batch normalisation folded into their producer.
        counter: What counted ``macs``. Every other field is the same for both counters.
        work: Totals for each kind of operator that ran. Added up from ``calls`` if omitted.
        calls: Every operator call, in order. Reshapes and the like are left out.

    Example:
        >>> Features(params=110, macs=200).flops
        400
    """

    params: int
    macs: int
    layers: int = 0
    depth: int = 0
    uncounted: tuple[str, ...] = ()
    lemur: Mapping[str, int] = field(default_factory=dict)
    input_shape: tuple[int, ...] | None = None
    conv_count: int = 0
    depthwise_conv_count: int = 0
    linear_count: int = 0
    norm_count: int = 0
    activation_elements: int = 0
    counter: Literal["operators", "thop"] = "operators"
    work: Mapping[str, Work] = field(default_factory=dict, repr=False)
    calls: tuple[Call, ...] = field(default=(), repr=False)
    peak_activation_elements: int = 0
    # Set by a count alone. `dataclasses.replace` drops them, since they may no longer fit `params`.
    _weights: StoredWeights | None = field(default=None, init=False, repr=False, compare=False)
    _graph: Graph | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Copies, so that the caller's lists and dicts cannot change a frozen value later.
        object.__setattr__(self, "uncounted", tuple(self.uncounted))
        object.__setattr__(self, "calls", tuple(self.calls))
        object.__setattr__(self, "lemur", _FrozenMapping(self.lemur))
        object.__setattr__(self, "work", _FrozenMapping(self.work or _add_up(self.calls)))
        if self.input_shape is not None:
            object.__setattr__(self, "input_shape", tuple(self.input_shape))

    @property
    def flops(self) -> int:
        """Floating-point operations per sample: two for each multiply-accumulate."""
        return 2 * self.macs

    def columns(self) -> dict[str, float]:
        """Return one flat row for a surrogate's ``predict``.

        ``channels``, ``height`` and ``width`` are present when a sample has three dimensions.
        """
        # Surrogates were fitted on true counts, which thop's are not.
        macs = sum(w.macs for w in self.work.values()) if self.counter == "thop" else self.macs
        counts = {column: getattr(self, name) for column, name in _FIELDS.items()}
        row = {**self.lemur, "true_macs": macs, **counts}
        if self.input_shape is not None and len(self.input_shape) == 3:
            row.update(zip(_IMAGE, self.input_shape, strict=True))
        return {name: float(value) for name, value in row.items()}


def _add_up(calls: Iterable[Call]) -> dict[str, Work]:
    rows: dict[str, list[tuple[int, ...]]] = {}
    for call in calls:
        rows.setdefault(call.kind, []).append(
            (1, call.macs, call.input_elements, call.output_elements, call.weight_elements)
        )
    return {kind: Work(*map(sum, zip(*group, strict=True))) for kind, group in rows.items()}


def feature_columns(features: Features) -> dict[str, float]:
    """``features.columns()``, without the counts that a hand-made ``Features`` left at zero."""
    columns = features.columns()
    has_modules = any(columns[name] for name in _MODULE_COUNTS)
    optional = _FIELDS.keys() - (_MODULE_COUNTS if has_modules else ())
    known = {name: value for name, value in columns.items() if value or name not in optional}
    return {"nn_total_params": float(features.params), **known}


def from_columns(columns: Mapping[str, float]) -> Features:
    """The inverse of ``feature_columns``, as far as it goes: the calls are lost."""
    counts = {name: int(value) for name, value in columns.items()}
    shape = tuple(counts.get(name, 0) for name in _IMAGE)
    fields: dict[str, Any] = {name: counts.get(column, 0) for column, name in _FIELDS.items()}
    return Features(
        params=counts["nn_total_params"],
        macs=counts["true_macs"],
        lemur={name: count for name, count in counts.items() if name.startswith("nn_")},
        input_shape=shape if all(shape) else None,
        **fields,
    )


def pack_calls(calls: Iterable[Call]) -> str:
    """Calls as text that is short enough for an attribute of a trial."""
    return base64.b64encode(zlib.compress(json.dumps(list(calls)).encode(), 9)).decode()


def unpack_calls(text: str) -> tuple[Call, ...]:
    """The inverse of ``pack_calls``. Raises ``ValueError`` for any other text."""
    try:
        unpacked = zlib.decompressobj().decompress(base64.b64decode(text), _MAX_UNPACKED_BYTES)
        return tuple(_call(*call) for call in json.loads(unpacked))
    except (zlib.error, TypeError, ValueError) as error:
        raise ValueError(f"A model's stored calls are malformed: {error!r}.") from error


def to_record(features: Features) -> dict[str, Any]:
    """The fields that stored probes hold. Calibrations in progress name a model by their hash."""
    record = {field.name: getattr(features, field.name) for field in dataclasses.fields(features)}
    for name in ("work", "peak_activation_elements", "_weights", "_graph"):
        del record[name]
    return {**record, "lemur": dict(features.lemur)}


def from_record(record: Any) -> Features:
    """The inverse of ``to_record``. Raises ``ValueError`` on a malformed one."""
    try:
        return Features(**{**record, "calls": [_call(*call) for call in record["calls"]]})
    except (KeyError, TypeError) as error:
        raise ValueError(f"A model's features are malformed: {error!r}.") from error


def _call(kind: Any, operator: Any, *rest: Any) -> Call:
    check_choice("A call's kind", kind, get_args(Kind))
    *counts, conv = rest
    macs, n_in, n_out, n_weights = (int(check_number("A call's count", n)) for n in counts)
    if conv is not None:
        conv = Convolution._make(tuple(item) if isinstance(item, list) else item for item in conv)
    return Call(kind, check_text("A call's operator", operator), macs, n_in, n_out, n_weights, conv)
