"""What both sides know of packed weights. A pack's lock file holds the path of the weights that it was made from."""

import os
from collections.abc import Iterator
from pathlib import Path

FOLDER = "weights"  # in Stoker's cache


def orphaned_packs(folder: Path) -> Iterator[Path]:
    """Those of models that have been deleted."""
    for lock in folder.glob("*.lock"):
        if (source := lock.read_bytes()) and not os.access(source, os.F_OK):
            yield from folder.glob(f"{lock.stem}-*.pack")
