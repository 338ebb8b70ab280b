"""Where Stoker keeps its files."""

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """Creates a private folder for files that can be rebuilt."""
    return make_private(_root("cache", platformdirs.user_cache_path("stoker")) / name)


def data_path(name: str) -> Path:
    """Returns the folder for files that cannot be rebuilt, without creating it."""
    return _root("data", platformdirs.user_data_path("stoker")) / name


def make_private(folder: Path) -> Path:
    """Creates the folder and any missing parents with mode 0700. Existing parents are left alone."""
    for part in (*reversed(folder.parents), folder):
        if not part.is_dir():
            part.mkdir(mode=0o700, exist_ok=True)
    if folder.stat().st_mode & 0o077 and folder.stat().st_uid == os.getuid():  # it was made by hand, or restored
        folder.chmod(0o700)
    return folder


def _root(kind: str, default: Path) -> Path:
    home = os.environ.get("STOKER_HOME")
    return Path(home).expanduser() / kind if home else default
