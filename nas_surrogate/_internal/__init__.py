"""Plumbing that knows nothing of searches or surrogates."""
