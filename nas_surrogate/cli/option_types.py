"""Readers of option values, for argparse's ``type=``."""

from __future__ import annotations

import argparse
import math
import re


def shape(text: str) -> tuple[int, ...]:
    """Sizes such as ``3x32x32`` or ``3,32,32``."""
    sizes = re.split(r"[xX,\s]+", text.strip("()[], "))
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"expected positive sizes such as 3x32x32, got {text!r}")
    return tuple(map(int, sizes))


def positive_count(text: str) -> int:
    """A whole number from 1."""
    if not text.isdecimal() or not 0 < _number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, got {text!r}")
    return int(text)


def positive_number(text: str) -> float:
    """A finite number above 0."""
    if not 0 < _number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return float(text)


def setting(text: str) -> tuple[str, float]:
    """``COLUMN=NUMBER``."""
    name, _, value = text.rpartition("=")
    if not name or not math.isfinite(_number(value)):
        raise argparse.ArgumentTypeError(f"expected COLUMN=NUMBER, got {text!r}")
    return name, float(value)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
