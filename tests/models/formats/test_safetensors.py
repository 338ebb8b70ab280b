"""Which files of a folder are the model."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from stoker.errors import ModelError
from stoker.models.reader import open_checkpoint

ONE = ["model.safetensors"]
TWO, THREE = ([f"model-0000{i + 1}-of-0000{count}.safetensors" for i in range(count)] for count in (2, 3))
FROM_ZERO = [f"model-0000{i}-of-00002.safetensors" for i in range(3)]


def weight_files(folder, present, indexed=None):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 8}))
    for name in present:
        save_file({name: np.zeros(1, np.float32)}, folder / name)
    if indexed:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {one: one for one in indexed}}))
    return [file.name for file in open_checkpoint(folder).weight_files]


@pytest.mark.parametrize(
    ("present", "indexed", "used"),
    [
        (ONE, THREE, ONE),
        (TWO, THREE, TWO),
        (TWO, ONE, TWO),
        (TWO, None, TWO),
        (FROM_ZERO, None, FROM_ZERO),
        (TWO + THREE[:1], THREE, TWO),
        (ONE + TWO + THREE, THREE, THREE),
        (ONE + TWO, None, ONE),
    ],
)
def test_an_index_that_is_stale_or_absent_gives_way_to_a_complete_set(tmp_path, present, indexed, used):
    assert weight_files(tmp_path, present, indexed) == used


@pytest.mark.parametrize(
    ("present", "indexed", "problem"),
    [
        (THREE[:2], THREE, f"{THREE[2]} is missing"),
        (TWO[1:], THREE, f"{TWO[0]} is missing"),
        (TWO, [*TWO, "mtp.safetensors"], "mtp.safetensors is missing"),
        (["model-1-of-999999999.safetensors"], None, "model-2-of-999999999.safetensors is missing"),
        (ONE + TWO, THREE, "several sets of weights"),
    ],
)
def test_a_missing_shard_is_still_reported(tmp_path, present, indexed, problem):
    with pytest.raises(ModelError, match=problem):
        weight_files(tmp_path, present, indexed)


@pytest.mark.parametrize("adapter", ["adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"])
def test_an_adapter_is_refused_with_or_without_its_base(tmp_path, adapter):
    (tmp_path / adapter).touch()
    with pytest.raises(ModelError, match=f"holds the adapter {adapter}"):
        open_checkpoint(tmp_path)
    with pytest.raises(ModelError, match=f"holds the adapter {adapter}"):
        weight_files(tmp_path, ONE)


def test_a_merged_model_may_keep_the_adapters_config(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    assert weight_files(tmp_path, ONE) == ONE
