"""The Python library: `load`, `Model` and `Session`."""
