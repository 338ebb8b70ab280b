"""The `stoker` command."""

import os
import sys


def main() -> None:
    # The frontend does no linear algebra, and numpy's idle threads would slow the engine's start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from stoker.cli.failures import one_line_failures
    from stoker.cli.verbs import app

    with one_line_failures():
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="stoker", standalone_mode=False))
