"""The tiny checkpoint as real exporters wrote it; `scripts/write_onnx_exports.py` makes the archive."""

import tarfile
from pathlib import Path

ARCHIVE = Path(__file__).parents[2] / "data" / "onnx_exports.tar.xz"
EXPORTS = ("genai-fp32", "genai-int4", "optimum")


def write_export(name: str, folder: Path) -> Path:
    """One of `EXPORTS`, without a tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(ARCHIVE) as archive:
        for entry in archive:
            if (path := Path(entry.name)).parent.name == name:
                (folder / path.name).write_bytes(archive.extractfile(entry).read())
    return folder
