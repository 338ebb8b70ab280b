"""Runs a function with loopback as its only network. Any process that it starts is killed when it returns."""

import fcntl
import importlib
import os
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

from tests.extras import lacking

_UNSHARE = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc", *["--map-root-user"] * bool(os.getuid())]
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1


def run_isolated(module, function, *arguments, seconds=600):
    if not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        lacking("`unshare` cannot make a network namespace here")
    command = [*_UNSHARE, sys.executable, "-m", __name__, module, function, *map(str, arguments)]
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, timeout=seconds, check=True)


if __name__ == "__main__":
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "this namespace has a route"
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*sys.argv[3:])
