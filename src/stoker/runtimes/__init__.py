"""Runtimes hold weights and per-sequence state, and run one packed forward step. They neither sample nor schedule."""
