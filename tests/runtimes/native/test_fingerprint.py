import ast
from pathlib import Path

import stoker
from stoker.models.runtime_choice import RUNTIMES
from stoker.runtimes import fingerprint

PACKAGE = Path(stoker.__file__).parent
# What the fingerprinted code imports from elsewhere. None of it computes a weight or describes a layer.
CANNOT_CHANGE_BITS = {
    "stoker._kernels",  # hashed as a binary
    "stoker.errors",
    "stoker.hardware",
    "stoker.models.footprint",
    "stoker.models.hub.digest",
    "stoker.models.pooling",
    "stoker.models.weight_cache",
    "stoker.options",
    "stoker.protocol.sampling",
    "stoker.runtimes.base",
    "stoker.runtimes.fingerprint",
}


def module_name(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


def test_it_covers_the_runtime_the_family_records_and_all_that_they_import():
    files = fingerprint.source_files("native")
    for folder in ("runtimes/native", "models/families", "models/formats"):
        assert set() < set((PACKAGE / folder).rglob("*.py")) <= set(files)
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("stoker")}
    assert imported - set(map(module_name, files)) <= CANNOT_CHANGE_BITS


def test_only_docstrings_and_comments_are_ignored():
    for file in {file for runtime in RUNTIMES for file in fingerprint.source_files(runtime)}:
        expected = ast.parse(file.read_bytes())
        for node in ast.walk(expected):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                del node.body[0]
        assert ast.dump(ast.parse(fingerprint.strip_prose(file.read_bytes()))) == ast.dump(expected), file


def test_it_changes_with_code_but_not_with_prose(tmp_path, monkeypatch):
    file = tmp_path / "family.py"
    monkeypatch.setattr(fingerprint, "source_files", lambda runtime: [file])
    found = []
    for source in ('x = "#a"\n', '"""Two\nlines."""\n\n# Why.\nx = "#a"  # it\'s so\n', 'x = "#b"\n'):
        file.write_text(source)
        found.append(fingerprint.fingerprint("native"))
    assert found[0] == found[1] != found[2]
