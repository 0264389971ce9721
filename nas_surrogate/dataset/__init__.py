"""Baseline plus offset: the accuracy of a model on a dataset, before any training."""
