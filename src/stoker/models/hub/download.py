"""Downloading into the Hugging Face cache so that a later run goes on where this one was stopped.

The Hub's library discards a partial file. So large files are fetched here, and the library then finds and links them.
"""

import fcntl
import glob
import hashlib
import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, snapshot_download
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, tqdm  # type: ignore[attr-defined]

from stoker.errors import ModelError
from stoker.options import format_size

_SMALL = (".json", ".jinja")
_SHA256 = re.compile(r"[0-9a-f]{64}")  # the tag of a file in large-file storage


class _NoProgress(tqdm):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"disable": True})  # type: ignore[no-untyped-call]


def download_files(repository: str, names: Collection[str], folder: Path) -> Path:
    """Returns the snapshot. `folder` is the repository's, in the cache. Progress goes to standard error."""
    for name in sorted(names):
        if not name.endswith(_SMALL):
            _fetch_blob(repository, name, folder / "blobs")
    patterns = [glob.escape(name) for name in names]
    return Path(
        str(snapshot_download(repository, allow_patterns=patterns, cache_dir=folder.parent, tqdm_class=_NoProgress))
    )


def _fetch_blob(repository: str, name: str, blobs: Path) -> None:
    file = get_hf_file_metadata(hf_hub_url(repository, name))
    size, digest = file.size or 0, file.etag or ""
    if not (_SHA256.fullmatch(digest) and 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE) or (blobs / digest).exists():
        return
    blobs.mkdir(parents=True, exist_ok=True)
    partial = blobs / f"{digest}.stoker.incomplete"
    with partial.open("a+b") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        if (blobs / digest).exists():  # another process was at it
            partial.unlink(missing_ok=True)
            return
        if (done := stream.seek(0, os.SEEK_END)) < size:
            if size - done > (free := shutil.disk_usage(blobs).free):
                raise ModelError(f"{name} needs {format_size(size - done)}, but {blobs} has {format_size(free)} free")
            url, headers = hf_hub_url(repository, name, revision=file.commit_hash), build_hf_headers()
            http_get(url, stream, resume_size=done, headers=headers, expected_size=size, displayed_filename=name)
        stream.seek(0)
        if hashlib.file_digest(stream, "sha256").hexdigest() != digest:
            partial.unlink()
            raise ModelError(f"{name} of {repository} arrived damaged, and was discarded; try again")
        partial.rename(blobs / digest)
