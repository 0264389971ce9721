"""Latency: measuring it, and device profiles that predict it."""

from nas_surrogate.latency.timing import pace  # noqa: F401  # MOVED
