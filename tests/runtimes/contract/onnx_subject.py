import os
import subprocess
import sys
from functools import partial

import pytest

from tests.runtimes.contract.onnx_exports import write_export
from tests.runtimes.contract.subjects import Subject

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the suite imports the library before Stoker does

NEEDS = "onnxruntime"
SUBJECTS = [
    Subject(name="genai_fp32", write=partial(write_export, "genai-fp32"), tolerance=1e-4, drift=1e-3),
    Subject(name="genai_int4", write=partial(write_export, "genai-int4"), tolerance=0.6, drift=0.3),
    Subject(name="optimum", write=partial(write_export, "optimum"), tolerance=1e-4, drift=1e-3),
]


def write_small(source, folder):
    for module in ("torch", "transformers", "onnx_ir", "onnxruntime_genai"):
        pytest.importorskip(module, reason=f"exporting a model to ONNX needs {module}")
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    subprocess.run([*builder, "-i", source, "-o", folder, "-c", folder / "cache"], check=True, capture_output=True)
    return folder
