"""One expression type, with its operators, its parser and its exporters."""
