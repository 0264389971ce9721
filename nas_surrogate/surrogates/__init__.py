"""The kinds of surrogate, their files, and those that are shipped for accuracy."""
