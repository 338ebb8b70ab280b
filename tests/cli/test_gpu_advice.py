"""`doctor`'s notice of a GPU that no runtime uses."""

import subprocess
import sys

import pytest

from stoker.cli import gpu_advice, gpu_discovery
from stoker.models import extras
from tests.cli.commands import run_here


def advice(vendors, **found):
    runtimes = {name: found.get(name, {}) for name in ("native", "llamacpp", "mlx")}
    return dict(gpu_advice.describe_unused_gpu(vendors, runtimes))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its devices in files")
def test_linux_lists_the_makers_of_display_controllers(tmp_path):
    devices = {"integrated": (0x030000, 0x8086), "headless": (0x030200, 0x10DE), "audio": (0x040300, 0x1002)}
    for name, (kind, vendor) in (devices | {"management": (0x030000, 0x1A03)}).items():
        (folder := tmp_path / "sys/bus/pci/devices" / name).mkdir(parents=True)
        (folder / "class").write_bytes(b"%#08x\n" % kind)
        (folder / "vendor").write_bytes(b"%#06x\n" % vendor)
    assert gpu_discovery.gpu_vendors(tmp_path) == ["NVIDIA", "Intel"]


def test_windows_lists_them_by_their_device_ids(monkeypatch):
    printed = b"PCI\\VEN_1002&DEV_744C&SUBSYS_10DE1002\\6&1\r\nROOT\\BASICDISPLAY\\0000\r\n"
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, 0, printed))
    monkeypatch.setattr(gpu_discovery, "find_program", lambda name: f"C:\\Windows\\{name}.exe")
    assert gpu_discovery._windows_vendors() == {0x1002}


@pytest.mark.parametrize(("vendor", "backend"), [("NVIDIA", "CUDA"), ("Intel", "VULKAN"), ("Apple", "METAL")])
def test_each_maker_gets_its_build_of_llama_cpp(vendor, backend):
    lines = advice([vendor, "AMD"])
    assert lines["Unused GPU"].startswith(vendor)
    assert f"-DGGML_{backend}=on" in lines["Command"]
    assert "--no-cache" in lines["Command"]
    assert "To use it natively" not in lines


def test_a_gpu_that_suits_the_cuda_backend_gets_its_extra():
    lines = advice([], native={"needs_cuda_extra": True})
    assert lines["Unused GPU"].startswith("NVIDIA")
    assert "[cuda]" in lines["To use it natively"]


def test_an_installed_build_is_replaced_without_its_dependencies(tmp_path, monkeypatch):
    monkeypatch.setattr(extras.metadata.Distribution, "from_name", lambda _: extras.metadata.Distribution.at(tmp_path))
    for folder in (tmp_path, None):
        monkeypatch.setattr(extras, "_package_folder", lambda _, folder=folder: folder)
        assert ("--force-reinstall --no-deps" in extras.llamacpp_build_command("CUDA")) == bool(folder)


def test_doctor_is_silent_about_a_gpu_that_is_used_or_unwanted(runtimes, monkeypatch):
    monkeypatch.setattr(gpu_discovery, "gpu_vendors", lambda: ["AMD"])
    runtimes |= {name: {"installed": True} for name in runtimes}
    assert "Unused GPU" in run_here("doctor", "--port", "1").stdout
    assert "Unused GPU" not in run_here("doctor", "--port", "1", "--device", "cpu").stdout
    assert not advice(["AMD"], llamacpp={"accelerator": "Vulkan0"})
    assert not advice([])
