"""Moved to nni_log."""

from nas_surrogate.logs.nni_log import reported_id as reported_id  # MOVED
