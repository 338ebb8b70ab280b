"""Which engines get the same fingerprint."""

import shutil

import pytest

from stoker.engine.build import build_engine
from stoker.options import EngineLaunch, EngineOptions
from tests.checkpoints import write_tiny
from tests.runtimes.native.families.tiny import write_family


def fingerprint(path, **options):
    options = EngineOptions(**{"threads": 1, "kv_memory": 1 << 22, "disk_cache": 0} | options)
    launch = EngineLaunch(path=str(path), name=path.name, connect="", options=options)
    return build_engine(launch)[1].info.fingerprint


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_a_copy_has_the_same_fingerprint_unless_its_quantization_differs(tmp_path, family):
    path = write_family(family, tmp_path / "a")
    copy = shutil.copytree(path, tmp_path / "b", copy_function=shutil.copy)
    assert fingerprint(path) == fingerprint(copy, threads=2, kv_memory=1 << 23)
    assert len({fingerprint(path), fingerprint(path, kv_bits=8), fingerprint(path, weights="bf16")}) == 3


def test_a_changed_weight_changes_the_fingerprint_even_if_few_prompts_use_it(tmp_path):
    def edit(tensors):
        tensors["model.embed_tokens.weight"][1] = 0

    before = fingerprint(write_tiny(tmp_path))
    assert fingerprint(write_tiny(tmp_path, edit=edit)) != before
