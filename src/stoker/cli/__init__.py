"""The `stoker` command."""

import os
import sys

from stoker.errors import StokerError


def main() -> None:
    # The frontend does no linear algebra, and numpy's idle threads would slow the engine's start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from stoker.cli.verbs import app

    try:
        app(prog_name="stoker")
    except StokerError as error:
        sys.exit(f"stoker: {error}")
