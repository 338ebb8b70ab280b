"""The runtimes that this environment has, and their accelerators. `python -m` on this module prints them as JSON."""

import json
import shlex
import sys
from contextlib import suppress
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

from stoker.models.likely_runtime import is_apple_silicon, llamacpp_has_gpu_backend

# An extra has its runtime's name.
_MODULES = {"native": "stoker._kernels", "llamacpp": "llama_cpp", "onnx": "onnxruntime", "mlx": "mlx_lm"}
_MLX_CUDA = ("mlx-cuda", "mlx-cuda-12", "mlx-cuda-13")


def is_installed(runtime: str) -> bool:
    """Without importing it."""
    return find_spec(_MODULES[runtime]) is not None


def accelerator(runtime: str) -> str:
    """The device that the runtime would use unasked, or "" for the CPU. A CPU build that competes is not imported."""
    with suppress(ImportError, OSError, RuntimeError):  # it is not installed, or its driver is missing
        if runtime == "llamacpp" and llamacpp_has_gpu_backend():
            return ", ".join(device.name for device in import_module("stoker.models.gguf_library").accelerators())
        if runtime == "mlx" and is_installed(runtime):
            if is_apple_silicon():
                return "Apple silicon"
            if any(_has_distribution(name) for name in _MLX_CUDA) and import_module("mlx.core").cuda.is_available():
                return "CUDA"
        if runtime == "onnx":
            return ", ".join(import_module("stoker.runtimes.onnx.providers").accelerators())
    return ""


def _has_distribution(name: str) -> bool:
    return any(True for _ in metadata.distributions(name=name))


def install_command(extra: str) -> str:
    """It adds the extra to this environment, from wherever Stoker itself came."""
    origin, installer = {}, ""
    with suppress(metadata.PackageNotFoundError, ValueError):
        distribution = metadata.distribution("stoker")
        installer = (distribution.read_text("INSTALLER") or "").strip()
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    python, url = shlex.quote(sys.executable), urlsplit(origin.get("url", ""))
    install = f"uv pip install --python {python}" if installer == "uv" else f"{python} -m pip install"
    if vcs := origin.get("vcs_info"):
        return f"{install} " + shlex.quote(f"stoker[{extra}] @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}")
    if url.scheme == "file" and (path := Path(unquote(url.path))).exists():
        return f"{install} {'-e ' * origin.get('dir_info', {}).get('editable', 0)}" + shlex.quote(f"{path}[{extra}]")
    return f"{install} '.[{extra}]' (in a clone of Stoker)"


def survey() -> dict[str, dict[str, object]]:
    from stoker.runtimes.native.architectures import ARCHITECTURES, ENCODERS

    found: dict[str, dict[str, object]] = {
        name: {"installed": True, "accelerator": accelerator(name)}
        if is_installed(name)
        else {"installed": False, "install": install_command(name)}
        for name in _MODULES
    }
    found["native"]["architectures"] = [*ARCHITECTURES, *ENCODERS]
    return found


if __name__ == "__main__":
    print(json.dumps(survey()))
