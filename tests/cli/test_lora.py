"""Adapters on the command line, and from the Hub."""

import json
import shutil

import pytest

from stoker.errors import ModelError
from stoker.models.formats.lora import read_lora
from stoker.models.hub.locate import locate, locate_adapter
from tests.adapters import seeded_factors, write_gguf_adapter, write_seeded
from tests.cli.commands import error_line, run_here, succeed


@pytest.fixture(scope="module")
def adapter(owl, tmp_path_factory):
    return write_seeded(tmp_path_factory.mktemp("adapter"), owl, base_model_name_or_path=str(owl))


def test_a_verb_applies_its_one_adapter(owl, adapter):
    def reply(*model):
        return json.loads(succeed("generate", *model, "Hi", "--max-tokens", 8, "--json", "--no-stdin"))["choices"]

    assert reply(adapter) == reply(owl, "--lora", f"a={adapter}") != reply(owl)
    two = run_here("generate", owl, "Hi", "--no-stdin", "--lora", f"a={adapter}", "--lora", f"b={adapter}")
    assert "only one adapter" in error_line(two, 2)


def test_the_doctor_reads_an_adapter(adapter, dry_run_here):
    assert f"{adapter}, for 14 layers" in succeed("doctor", adapter)


def test_an_adapter_is_downloaded_and_listed(hub, owl, adapter):
    hub.files = {file.name: file.read_bytes() for file in adapter.iterdir()} | {"optimizer.pt": b"large"}
    _, base, found = locate("org/owl")
    assert (base, found) == (owl, locate_adapter("org/owl", download=False))
    assert {file.name for file in found.iterdir()} == {file.name for file in adapter.iterdir()}
    assert succeed("list").split()[:2] == ["org/owl", "lora"]


def test_a_gguf_adapter_is_downloaded_but_needs_a_base(hub, owl, tmp_path):
    config, factors = {"model_type": "llama", "num_hidden_layers": 2}, seeded_factors({"lm_head": (8, 8)})
    hub.files = {"tuned-f16.gguf": write_gguf_adapter(tmp_path / "a.gguf", config, factors).read_bytes()}
    with pytest.raises(ModelError, match="is a LoRA adapter"):
        locate("org/owl:F16")
    assert locate_adapter("org/owl") == locate_adapter("org/owl", download=False)
    with pytest.raises(ModelError, match="does not say which model it is for"):
        locate(tmp_path / "a.gguf")
    named = write_gguf_adapter(tmp_path / "b.gguf", config, factors, **{"general.base_model.0.repo_url": str(owl)})
    assert locate(named) == ("b.gguf", owl, named)


def test_compare_does_not_take_the_base_as_an_adapters_reference(owl, adapter):
    for model in ([adapter], [owl, "--lora", f"a={adapter}"], [owl, "--reference", adapter]):
        assert "the reference applies no adapter" in error_line(run_here("compare", *model), 1)


@pytest.mark.parametrize("find", [locate, locate_adapter])
def test_a_path_beside_an_adapter_is_answered_with_the_right_one(adapter, tmp_path, find):
    for step in (500, 1000):
        shutil.copytree(adapter, tmp_path / f"checkpoint-{step}")
    with pytest.raises(ModelError, match=r"name one, such as .*checkpoint-1000$"):
        find(str(tmp_path))
    with pytest.raises(ModelError, match=r"name its folder, .*checkpoint-500$"):
        find(str(tmp_path / "checkpoint-500" / "adapter_model.safetensors"))


def test_a_whole_model_is_no_adapter(owl):
    with pytest.raises(ModelError, match="is a whole model"):
        read_lora(owl)
