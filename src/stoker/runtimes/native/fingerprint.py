"""The hash that is equal only if two native runtimes compute the same KV bits."""

import inspect
import re
from pathlib import Path

import xxhash

from stoker._kernels import Device

_PACKAGE = Path(__file__).parents[2]
_CODE = (
    "runtimes/native/**/*.py",
    "models/families/*.py",
    "models/formats/**/*.py",
    "models/checkpoint.py",
    "models/tensors.py",
)
# Matches a docstring, a string (which is kept, since it may contain "#") or a comment. Parsing would take far longer.
_PROSE = re.compile(rb'^ *""".*?"""|("(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])*\')|#[^\n]*', re.MULTILINE | re.DOTALL)


def fingerprint(*settings: object) -> str:
    digest = xxhash.xxh3_128(repr(settings).encode())
    digest.update(Path(inspect.getfile(Device)).read_bytes())
    for file in source_files():
        digest.update(strip_prose(file.read_bytes()))
    return digest.hexdigest()


def source_files() -> list[Path]:
    return sorted(file for pattern in _CODE for file in _PACKAGE.glob(pattern))


def strip_prose(source: bytes) -> bytes:
    """Editing a docstring or a comment must not invalidate the disk cache."""
    return b"\n".join(line.rstrip() for line in _PROSE.sub(rb"\1", source).splitlines() if line.strip())
