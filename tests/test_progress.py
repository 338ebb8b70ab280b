import itertools
import logging
import re
from types import SimpleNamespace

import pytest

from stoker.models.hub.digest import weights_digest
from tests.runtimes.forward import load
from tests.runtimes.native.families.tiny import write_family


@pytest.fixture
def slow_clock(monkeypatch):
    monkeypatch.setattr("stoker.progress.time", SimpleNamespace(monotonic=itertools.count(step=11).__next__))


def test_the_first_start_logs_its_progress(tmp_path, home, slow_clock, caplog):
    caplog.set_level(logging.INFO, "stoker")
    load(write_family("qwen3_moe", tmp_path), threads=1)
    assert "Reading model.safetensors: 100% of" in caplog.text
    shares = [int(share) for share in re.findall(r"Packing the weights: (\d+)%", caplog.text)]
    assert (shares == sorted(shares), shares[0] < 50, shares[-1]) == (True, True, 100)
    caplog.clear()
    load(tmp_path, threads=1)
    assert "%" not in caplog.text


def test_a_file_with_two_names_is_read_once_without_a_disk_cache(tmp_path, slow_clock, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "stoker")
    monkeypatch.setattr("stoker.models.hub.digest.cache_folder", lambda name: tmp_path / "absent")
    (blob := tmp_path / "blob").write_bytes(b"weights")
    (link := tmp_path / "link").symlink_to(blob)
    assert weights_digest([link]) == weights_digest([blob])
    assert re.findall(r"Reading (\w+)", caplog.text) == ["link"]


def test_a_terminal_gets_one_line_that_is_erased(tmp_path, home, slow_clock, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    load(write_family("qwen3", tmp_path), threads=1)
    assert re.fullmatch(r"[^\n]*Packing the weights: 100% of [^\n]*\r\x1b\[K", capsys.readouterr().err)
