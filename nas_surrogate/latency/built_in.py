from nas_surrogate.latency.profile import PROFILES, Device, as_profile  # noqa: F401  # MOVED
