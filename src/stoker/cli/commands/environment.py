"""Checks the STOKER_* variables that no flag's parser checks."""

import difflib
import logging
import os

from stoker.errors import StokerError
from stoker.logs import FORMAT_VARIABLE

log = logging.getLogger(__name__)

_PREFIX = "STOKER_"
_FREE_PREFIXES = ("STOKER_KEY_", "STOKER_TEST_")  # These are for `key_env` in the config file, and for the tests.
KNOWN_VARIABLES = {"STOKER_HOME", "STOKER_ISA", "STOKER_SESSION_DAYS", "STOKER_SESSION_SIZE"}  # Each flag adds its own.


def check_environment() -> None:
    if (log_format := os.environ.get(FORMAT_VARIABLE) or "text") not in ("text", "json"):
        raise StokerError(f"{FORMAT_VARIABLE} is {log_format!r}; choose from text, json")
    if os.environ.get("STOKER_ISA"):
        from stoker.hardware import chosen_isa

        chosen_isa()
    known = [variable.removeprefix(_PREFIX) for variable in KNOWN_VARIABLES]
    for variable in sorted(os.environ.keys() - KNOWN_VARIABLES):
        if variable.upper().startswith(_PREFIX) and not variable.startswith(_FREE_PREFIXES):
            close = difflib.get_close_matches(variable.upper().removeprefix(_PREFIX), known, 1)
            advice = f"; did you mean {_PREFIX}{close[0]}?" if close else ""
            log.warning("%s is not one of Stoker's variables, and is ignored%s", variable, advice)
