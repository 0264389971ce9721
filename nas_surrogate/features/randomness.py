from nas_surrogate.features.isolation import restore_global_generators  # noqa: F401  # MOVED
