"""Differential testing on random compositions. `python -m tests.fuzz --help` runs it for long."""
