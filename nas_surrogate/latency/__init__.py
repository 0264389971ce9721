"""Latency: measuring it, and device profiles that predict it."""
