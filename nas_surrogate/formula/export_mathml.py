from nas_surrogate.formula.export import MINUS, Row, to_mathml  # noqa: F401  # MOVED
