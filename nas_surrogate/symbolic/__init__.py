"""Symbolic regression: engines behind one interface, and the checks on what they find."""
