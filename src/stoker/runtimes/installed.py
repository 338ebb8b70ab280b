"""Detects the installed runtimes and their accelerators. Run as a module, it prints them as JSON for `doctor`."""

import json
import shlex
import sys
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from stoker.errors import DeviceError
from stoker.models.runtime_choice import RUNTIMES, built_for_accelerator, is_installed


def accelerator(runtime: str) -> str:
    """An `AcceleratorProbe` that asks the runtime's library. It does not import a CPU build of llama.cpp or MLX."""
    device = built_for_accelerator(runtime)
    try:
        if runtime == "llamacpp" and device:
            return ", ".join(gpu.name for gpu in import_module("stoker.models.formats.gguf.llamacpp").accelerators())
        if runtime == "mlx" and device == "CUDA" and not import_module("mlx.core").cuda.is_available():
            return ""
        if runtime == "onnx":
            return ", ".join(import_module("stoker.runtimes.onnx.loading").accelerators())
    except (ImportError, OSError, RuntimeError):  # it is not installed, or its driver is missing
        return ""
    return device


def install_command(extra: str) -> str:
    """Returns the command that installs the extra from the same source as Stoker itself."""
    origin = {}
    installer = ""
    with suppress(metadata.PackageNotFoundError, ValueError):
        distribution = metadata.distribution("stoker")
        installer = (distribution.read_text("INSTALLER") or "").strip()
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    python = shlex.quote(sys.executable)
    install = f"uv pip install --python {python}" if installer == "uv" else f"{python} -m pip install"
    if vcs := origin.get("vcs_info"):
        return f"{install} " + shlex.quote(f"stoker[{extra}] @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}")
    url = urlsplit(origin.get("url", ""))
    path = Path(unquote(url.path))
    if url.scheme == "file" and path.exists():
        editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
        return f"{install} {editable}" + shlex.quote(f"{path}[{extra}]")
    return f"{install} '.[{extra}]' (in a clone of Stoker)"


def survey(device: str = "auto") -> dict[str, dict[str, object]]:
    runtimes: dict[str, dict[str, object]] = {
        name: {"installed": True, "accelerator": accelerator(name)}
        if is_installed(name)
        else {"installed": False, "install": install_command(name)}
        for name in RUNTIMES
    }
    try:
        runtimes["native"]["accelerator"] = import_module("stoker.runtimes.native.cuda.discovery").gpu_name(device)
    except DeviceError as error:
        runtimes["native"]["problem"] = str(error)
    return runtimes


if __name__ == "__main__":
    print(json.dumps(survey(*sys.argv[1:])))
