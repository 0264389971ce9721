"""Named by released pickles."""

from nas_surrogate.nni._middleware import LatencyProfiler as LatencyProfiler  # MOVED
