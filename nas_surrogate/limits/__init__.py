"""Limits that a model must meet, for any search framework."""
