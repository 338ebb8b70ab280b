"""Real ONNX exports of the tiny checkpoint, archived by `scripts/write_onnx_exports.py`."""

import tarfile
from pathlib import Path

ARCHIVE = Path(__file__).parents[2] / "data" / "onnx_exports.tar.xz"
EXPORTS = ("genai-fp32", "genai-int4", "optimum")


def write_export(name: str, folder: Path) -> Path:
    """Writes one of `EXPORTS`, without a tokenizer."""
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(ARCHIVE) as archive:
        for entry in archive:
            if (path := Path(entry.name)).parent.name == name:
                (folder / path.name).write_bytes(archive.extractfile(entry).read())
    return folder
