"""Features as JSON values, so that timings can be fitted after the models are gone."""

from __future__ import annotations

import dataclasses
from typing import Any, get_args

from nas_surrogate._internal.checks import check_choice, check_number, check_text
from nas_surrogate.features.record import Call, Convolution, Features, Kind


def to_record(features: Features) -> dict[str, Any]:
    """Every field but ``work``, which is the sum of the calls."""
    record = {field.name: getattr(features, field.name) for field in dataclasses.fields(features)}
    del record["work"]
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
