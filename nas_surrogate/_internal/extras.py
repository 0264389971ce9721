from nas_surrogate._internal.imports import how_to_install, import_extra  # noqa: F401  # MOVED
