import shutil
from pathlib import Path

from stoker.runtimes import fingerprint

SHARED = {"onnx": ["buffered.py"], "mlx": ["buffered.py"]}


def test_the_fingerprint_covers_every_source_file_of_a_runtime(model, tmp_path, monkeypatch):
    copy = shutil.copytree(Path(fingerprint.__file__).parent, tmp_path / "runtimes")
    monkeypatch.setattr(fingerprint, "_PACKAGE", tmp_path)
    seen = [model.load().capabilities.fingerprint]
    assert model.load().capabilities.fingerprint == seen[0]
    own = list((copy / model.runtime).glob("*.py"))
    assert own
    for source in [*own, copy / "sizing.py", *(copy / name for name in SHARED.get(model.runtime, ()))]:
        source.write_text(source.read_text() + "edited = True\n")
        seen.append(model.load().capabilities.fingerprint)
    assert len(set(seen)) == len(seen)
