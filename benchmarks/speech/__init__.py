"""Benchmarks of speech to text, on synthetic speech."""
