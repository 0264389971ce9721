"""One expression type, its parser and exporters, and the file format of every surrogate."""
