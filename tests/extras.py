"""Skips tests whose optional dependencies are missing."""

import os
from importlib.util import find_spec

import pytest


def lacking(reason):
    """Skips the test, or fails it if STOKER_TEST_EXTRAS=1 says that every extra must be installed."""
    if os.environ.get("STOKER_TEST_EXTRAS") == "1":
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def need(module, extra):
    if find_spec(module) is None:
        lacking(f'{module} is not installed: pip install ".[{extra}]"')
