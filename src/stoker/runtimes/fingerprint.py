"""The hash that is equal only if two engines compute the same KV bits."""

import inspect
import re
from collections.abc import Iterable
from pathlib import Path

import xxhash

from stoker._kernels import Device
from stoker.models.hub.digest import weights_digest

_PACKAGE = Path(__file__).parents[1]
# The code that can change a runtime's bits, besides its own package.
_OTHER_CODE = {
    "native": ["models/families/*.py", "models/formats/**/*.py", "models/checkpoint.py", "models/tensors.py"],
    "llamacpp": ["models/formats/gguf/llamacpp.py"],
    "onnx": ["runtimes/buffered.py"],
    "mlx": ["runtimes/buffered.py"],
}
# Matches a docstring, a string (which is kept, since it may contain "#") or a comment. Parsing would take far longer.
_PROSE = re.compile(rb'^ *""".*?"""|("(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])*\')|#[^\n]*', re.MULTILINE | re.DOTALL)


def fingerprint(runtime: str, *settings: object, files: Iterable[Path] = ()) -> str:
    """Hashes the runtime's code, the settings, and the contents of the files."""
    digest = xxhash.xxh3_128(repr((weights_digest(files), settings)).encode())
    if runtime == "native":
        digest.update(Path(inspect.getfile(Device)).read_bytes())
    for file in source_files(runtime):
        digest.update(strip_prose(file.read_bytes()))
    return digest.hexdigest()


def source_files(runtime: str) -> list[Path]:
    patterns = [f"runtimes/{runtime}/**/*.py", "runtimes/sizing.py", *_OTHER_CODE.get(runtime, ())]
    return sorted(file for pattern in patterns for file in _PACKAGE.glob(pattern))


def strip_prose(source: bytes) -> bytes:
    """Editing a docstring or a comment must not invalidate the disk cache."""
    return b"\n".join(line.rstrip() for line in _PROSE.sub(rb"\1", source).splitlines() if line.strip())
