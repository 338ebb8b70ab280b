"""Which native runtimes get the same fingerprint."""

import json
import shutil

import msgspec
import pytest

from stoker._kernels import supported_isas
from stoker.models.families import DECODERS
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from stoker.runtimes import fingerprint as hashing
from stoker.runtimes.native.loading import load_native
from tests.checkpoints import write_gguf, write_tiny
from tests.runtimes.native.families.tiny import write_family

# Users' disk caches and recorded replies depend on these. They change only with ARITHMETIC_VERSION or the KV format.
PINNED = {
    "gemma3": "45e7a6bf8599f82ed36b055f6461e267",
    "qwen3_5_moe": "e9caf54d4066a8bf0b0f02d0ca3610c3",
    "q4": "237bbe2712b04fd0e62cc0604d674cf7",
    "bf16": "ddf1db63fee3b699ab2c203e101ade6b",
}


def fingerprint(path, **options):
    options = EngineOptions(**{"threads": 1, "kv_memory": 1 << 23} | options)
    return load_native(open_checkpoint(path), options).capabilities.fingerprint


def test_fingerprints_stay_the_same_from_release_to_release(tmp_path):
    found = {family: fingerprint(write_family(family, tmp_path / family)) for family in ("gemma3", "qwen3_5_moe")}
    llama = write_tiny(tmp_path / "llama")
    found |= {"q4": fingerprint(llama, weights="q4"), "bf16": fingerprint(llama, weights="bf16")}
    assert found == PINNED


@pytest.mark.parametrize("isa", supported_isas())
def test_a_copy_on_another_machine_has_the_same_fingerprint(tmp_path, monkeypatch, isa):
    folder = write_tiny(tmp_path / "here")
    gguf = write_gguf(folder, tmp_path / "one.gguf")
    expected = fingerprint(folder), fingerprint(gguf)
    copy = shutil.copytree(folder, tmp_path / "there", copy_function=shutil.copy)
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(dict(reversed(config.items())), indent=2))
    monkeypatch.setenv("STOKER_ISA", isa)
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "home"))
    options = {"threads": 2, "kv_memory": 1 << 22, "context": 64}
    renamed = gguf.rename(tmp_path / "other.gguf")
    assert (fingerprint(copy, weights="q8", **options), fingerprint(renamed, **options)) == expected


def test_a_new_field_in_a_config_class_keeps_the_fingerprint(tmp_path, monkeypatch):
    before = fingerprint(path := write_tiny(tmp_path))
    family = DECODERS["llama"]
    extended = msgspec.defstruct("Extended", [("new_key", int, 1)], bases=(family.config,), kw_only=True)
    monkeypatch.setitem(DECODERS, "llama", msgspec.structs.replace(family, config=extended))
    assert fingerprint(path) == before


def test_whatever_changes_bits_changes_the_fingerprint(tmp_path, monkeypatch):
    def clear_one_row(tensors):
        tensors["model.embed_tokens.weight"][1] = 0

    path = write_tiny(tmp_path / "plain")
    dynamic = write_tiny(tmp_path / "dynamic", rope_scaling={"rope_type": "dynamic", "factor": 4})
    found = [
        *(fingerprint(path, weights=weights, kv_bits=bits) for weights in ("q8", "q4", "bf16") for bits in (8, 16)),
        *(fingerprint(dynamic, context=context) for context in (1024, 2048)),
        fingerprint(write_tiny(tmp_path / "row", edit=clear_one_row)),
        fingerprint(write_tiny(tmp_path / "epsilon", rms_norm_eps=0.5)),
    ]
    monkeypatch.setattr(hashing, "ARITHMETIC_VERSION", hashing.ARITHMETIC_VERSION + 1)
    assert len({*found, fingerprint(path)}) == len(found) + 1
