"""The learning curve that Stage 2's boosting starts from.

A run gets as far as its steps, rate and model allow together, and fails if the rate is too high for
it. Trees can only approach such slanted borders in steps, and need more runs for it than there are.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from nas_surrogate._internal.checks import check_number, check_record, check_text, wrong_field
from nas_surrogate._internal.columns import Floats
from nas_surrogate.formula.parser import parse
from nas_surrogate.surrogates.trees import evaluate_terms

PARTS = ("learned", "stable", "ceiling")


class Term(NamedTuple):
    """An expression, how it was spread in the corpus, and its weight per ``sd`` in each part."""

    text: str
    low: float
    high: float
    mean: float
    sd: float
    learned: float = 0.0
    stable: float = 0.0
    ceiling: float = 0.0


class LearningCurve:
    """Height above chance, in spans: ``ceiling * logistic(learned) * logistic(stable)``.

    Args:
        terms: Each part is a weighted sum of these, held within their ranges.
        base: Each of ``PARTS`` when all terms are at their means.
    """

    def __init__(self, terms: Sequence[Term], base: Sequence[float]) -> None:
        self.terms, self._base = tuple(terms), np.array(base)
        self._expressions = [parse(term.text) for term in terms]
        if not all(term.inputs for term in self._expressions) or min(t.sd for t in terms) <= 0:
            raise wrong_field("curve.terms", "expressions of columns, with sd above 0", terms)
        self.inputs = tuple(dict.fromkeys(n for term in self._expressions for n in term.inputs))
        numbers = np.array([term[1:] for term in terms], dtype=float)
        self._low, self._high, self._mean, self._sd = numbers[:, :4].T
        self._weights = numbers[:, 4:]

    def standardise(self, columns: Mapping[str, Floats]) -> Floats:
        """A column per term, NaN where it is unknown."""
        values = evaluate_terms(self._expressions, columns)
        return (values.clip(self._low, self._high) - self._mean) / self._sd

    def __call__(self, columns: Mapping[str, Floats]) -> Floats:
        """One height per row. Over the terms that are unknown, it is about the average."""
        with np.errstate(all="ignore"):
            values = self.standardise(columns)
            is_unknown = np.isnan(values)
            sums = self._base + np.where(is_unknown, 0.0, values) @ self._weights
            # The logistic of a normal variable has about this mean.
            flattening = np.sqrt(1 + np.pi / 8 * (is_unknown @ self._weights[:, :2] ** 2))
            learned, stable = (1 / (1 + np.exp(-sums[:, :2] / flattening))).T
            return np.asarray(sums[:, 2] * learned * stable)

    def to_json(self) -> dict[str, Any]:
        """The inverse of ``from_json``."""
        return {
            "base": dict(zip(PARTS, self._base.tolist(), strict=True)),
            "terms": [term._asdict() for term in self.terms],
        }

    @classmethod
    def from_json(cls, value: object) -> Self:
        """Raises ``ValueError`` on a malformed one."""
        record = check_record("curve", value, required=("base", "terms"))
        base = check_record("curve.base", record["base"], required=PARTS)
        if not isinstance(record["terms"], list) or not record["terms"]:
            raise wrong_field("curve.terms", "a list that is not empty", record["terms"])
        terms = [_read_term(term) for term in record["terms"]]
        return cls(terms, [check_number(f"curve.base.{part}", base[part]) for part in PARTS])


def _read_term(value: object) -> Term:
    record = check_record("A term of the curve", value, required=Term._fields)
    numbers = (check_number(f"A term's {name}", record[name]) for name in Term._fields[1:])
    return Term(check_text("A term's text", record["text"]), *numbers)
