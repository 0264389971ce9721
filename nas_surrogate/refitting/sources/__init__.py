"""Readers of trial logs. None of them changes what it reads."""
