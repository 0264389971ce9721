from nas_surrogate._internal.imports import import_object, importable, users_code  # noqa: F401  # MOVED
