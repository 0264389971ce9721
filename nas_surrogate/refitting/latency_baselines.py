"""Now in ``baselines``."""

from nas_surrogate.refitting import baselines  # MOVED

predict_baselines = baselines.predict_latency_baselines  # MOVED
