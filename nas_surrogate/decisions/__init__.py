"""Forecasts, decisions and constraints. Nothing here knows a search framework."""
