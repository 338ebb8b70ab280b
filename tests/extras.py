"""Tests of what is optional."""

import os
from importlib.util import find_spec

import pytest


def lacking(reason):
    """Skip, unless STOKER_TEST_EXTRAS=1 says that everything must be there."""
    if os.environ.get("STOKER_TEST_EXTRAS") == "1":
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def need(module, extra):
    if find_spec(module) is None:
        lacking(f'{module} is not installed: pip install ".[{extra}]"')
