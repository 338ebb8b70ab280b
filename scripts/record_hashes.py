"""Records the golden hashes of the tests and of `stoker doctor --self-test`.

Run from the project's root, with the extra `test`: python -m scripts.record_hashes [--new]

A new case is always added, and `--new` runs only those. A recorded hash changes only if ARITHMETIC_VERSION differs from
the one in its file. To change hashes a second time between two releases, first restore the released files with git.
"""

import json
import logging
import os
import sys
import tempfile
from pathlib import Path

from stoker.runtimes.fingerprint import ARITHMETIC_VERSION
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.self_test import checks
from stoker.runtimes.native.self_test.data import hash_arrays
from tests.golden import cases


def record(file, hashes):
    """Refuses to change a hash under the same version, since users' caches and results rely on it."""
    old = json.loads(file.read_text()) if file.exists() else {"arithmetic_version": 0, "hashes": {}}
    changed = [name for name, value in old["hashes"].items() if hashes.get(name, value) != value]
    if changed and old["arithmetic_version"] >= ARITHMETIC_VERSION:
        sys.exit(f"{file}: these have changed, so fix the cause or raise ARITHMETIC_VERSION: {', '.join(changed)}")
    file.write_text(json.dumps({"arithmetic_version": ARITHMETIC_VERSION, "hashes": hashes}, indent=1) + "\n")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["STOKER_HOME"] = scratch
        kept = json.loads(cases.RECORDED.read_text())["hashes"] if "--new" in sys.argv else {}
        record(
            cases.RECORDED,
            {name: kept.get(name) or case(Path(tempfile.mkdtemp(dir=scratch))) for name, case in cases.CASES.items()},
        )
    backend = CpuBackend()
    record(checks.RECORDED, {name: hash_arrays(check(backend)) for name, check in checks.CHECKS.items()})
