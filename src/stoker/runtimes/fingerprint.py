"""The KV fingerprint of the runtimes that wrap another library."""

from collections.abc import Iterable
from pathlib import Path

import xxhash


def fingerprint(files: Iterable[Path], packages: Iterable[str], *settings: object) -> str:
    """Hashes the files' paths, sizes and times, the source of these packages in `runtimes/`, and the settings."""
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files)]
    digest = xxhash.xxh3_128(repr((stamps, settings)).encode())
    for package in packages:
        for source in sorted((Path(__file__).parent / package).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()
