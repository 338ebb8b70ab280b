import shutil
from pathlib import Path

from stoker.runtimes import fingerprint

PACKAGES = {"llamacpp": ["llamacpp"], "onnx": ["buffered", "onnx"], "mlx": ["buffered", "mlx"]}


def test_the_fingerprint_covers_every_source_file_of_a_wrapping_runtime(model, tmp_path, monkeypatch):
    copy = shutil.copytree(Path(fingerprint.__file__).parent, tmp_path / "runtimes")
    monkeypatch.setattr(fingerprint, "__file__", str(copy / "fingerprint.py"))
    seen = [model.load().capabilities.fingerprint]
    assert model.load().capabilities.fingerprint == seen[0]
    for package in PACKAGES.get(model.runtime, ()):
        sources = list((copy / package).glob("*.py"))
        assert sources
        for source in sources:
            source.write_text(source.read_text() + "# edited\n")
            seen.append(model.load().capabilities.fingerprint)
    assert len(set(seen)) == len(seen)
