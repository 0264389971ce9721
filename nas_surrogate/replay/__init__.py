"""Recorded training curves, offered again to real Optuna studies to compare pruners."""
