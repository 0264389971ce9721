"""Recorded training runs, offered again to real Optuna studies to compare samplers and pruners."""
