"""Loads the logit processors that its arguments name, as an engine would, and exits with the reason if one fails."""

import sys

from stoker.engine.sampling.logit_processors import LogitProcessors
from stoker.errors import StokerError

if __name__ == "__main__":
    try:
        LogitProcessors(sys.argv[1:])
    except StokerError as error:
        sys.exit(" ".join(str(error).split()))
