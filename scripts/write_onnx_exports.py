"""Rewrite the tests' ONNX exports of the tiny checkpoint. Needs torch, transformers, onnxruntime-genai and onnx-ir.

Optimum pins an older transformers, so it is run from another environment, which has optimum-onnx.
Run from the project's root: python -m scripts.write_onnx_exports OTHER_ENVIRONMENT/bin/python
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import onnx

from tests.checkpoints import write_tiny
from tests.runtimes.contract.onnx_exports import ARCHIVE

_TOKENIZER = {"version": "1.0", "added_tokens": [], "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}
_GRAPH_FILES = ("genai_config.json", "config.json", "model.onnx", "model.onnx.data")


def export(python: str, *arguments: str | Path) -> None:
    subprocess.run([python, "-m", *arguments], check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})


def strip_provenance(file: Path) -> None:
    """Exporters record stack traces, which contain local paths."""
    model = onnx.load(file, load_external_data=False)
    for node in model.graph.node:
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    onnx.save(model, file)


def main(optimum_python: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        source = write_tiny(root / "source")
        (source / "tokenizer.json").write_text(json.dumps(_TOKENIZER))  # the builder needs one to copy
        for precision in ("fp32", "int4"):
            folders = ("-i", source, "-o", root / f"genai-{precision}", "-c", root / "cache")
            export(sys.executable, "onnxruntime_genai.models.builder", *folders, "-p", precision, "-e", "cpu")
        task = ("--task", "text-generation-with-past")
        export(optimum_python, "optimum.exporters.onnx", "-m", source, *task, root / "optimum")
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            for name in ("genai-fp32", "optimum", "genai-int4"):
                strip_provenance(root / name / "model.onnx")
                for file in filter(Path.exists, (root / name / file for file in _GRAPH_FILES)):
                    entry = tarfile.TarInfo(f"{name}/{file.name}")
                    entry.size = file.stat().st_size
                    with file.open("rb") as stream:
                        archive.addfile(entry, stream)


if __name__ == "__main__":
    main(*sys.argv[1:])
