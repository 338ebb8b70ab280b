"""The table of suggested models, and the choice among them."""

from pathlib import Path

import pytest

from stoker.models.checkpoint import Checkpoint
from stoker.models.footprint import estimate
from stoker.models.hub.names import parse_hub_name
from stoker.models.hub.suggestions import SUGGESTIONS, advice, choose, suggest
from stoker.options import EngineOptions
from stoker.server.models.memory import MemoryEstimate

GB = 10**9
URL = "http://127.0.0.1:8377/"
# The family, layers, KV heads, head size and vocabulary of each suggestion.
SHAPES = [
    ("llama", 32, 5, 64, 49_152),
    ("llama", 24, 32, 64, 49_152),
    ("smollm3", 36, 4, 128, 128_256),
    ("qwen3", 36, 8, 128, 151_936),
    ("qwen3", 36, 8, 128, 151_936),
    ("gpt_oss", 24, 8, 64, 201_088),
    ("qwen3_moe", 48, 4, 128, 151_936),
]


def sizes(suggestions):
    return [one.description.split()[0] for one in suggestions]


@pytest.mark.parametrize(("suggestion", "shape"), list(zip(SUGGESTIONS, SHAPES, strict=True)))
def test_a_suggestions_memory_is_the_servers_estimate(suggestion, shape):
    keys = ("model_type", "num_hidden_layers", "num_key_value_heads", "head_dim", "vocab_size")
    config = dict(zip(keys, shape, strict=True))
    config |= {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 2 * config["num_key_value_heads"]}
    checkpoint = Checkpoint(Path(), "safetensors", config, Path(), config["vocab_size"], frozenset(), {}, ())
    options = EngineOptions(runtime="native")
    needs = MemoryEstimate("", estimate(checkpoint, options)._replace(weights=suggestion.weights), options)
    assert suggestion.memory == pytest.approx(needs.total(needs.least_kv), abs=2e6)
    assert str(parse_hub_name(suggestion.name)) == suggestion.name


@pytest.mark.parametrize(
    ("memory", "disk", "cores", "expected"),
    [
        (64, 500, 16, ["360M", "8B", "21B", "30B"]),
        (12, 500, 8, ["360M", "3B", "4B", "8B"]),
        (3, 500, 8, ["360M", "1.7B"]),
        (64, 6, 16, ["360M", "1.7B", "4B"]),  # The packed weights take disk space too.
        (64, 500, 2, ["360M", "4B", "21B", "30B"]),  # A dense 8B would be slow, but a mixture of experts is not.
        (64, 500, 1, ["360M", "1.7B"]),
        (0.6, 500, 16, []),  # The smallest would load, but with hardly any context.
    ],
)
def test_the_choice_follows_memory_disk_and_cores(memory, disk, cores, expected):
    assert sizes(choose(memory * GB, disk * GB, cores)) == expected


def test_a_model_that_is_offered_is_not_suggested(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "not" / "created"))
    assert suggest(GB) == [SUGGESTIONS[0]]
    assert suggest(GB, [f"hf.co/{SUGGESTIONS[0].name}:latest"]) == []


def test_the_advice_says_what_to_do_next():
    allowed, refused = advice(URL, GB, downloads_allowed=True), advice(URL, GB, downloads_allowed=False)
    assert f"open {URL} and pull one there" in allowed
    assert "--allow-downloads" not in allowed
    assert "restart with --allow-downloads" in refused
    for text in (allowed, refused):
        assert "\n  stoker pull HuggingFaceTB/SmolLM2-360M-Instruct\n" in text
        assert text.endswith("690.5 MiB to download; needs 541.7 MiB of memory")
    assert "No suggested model fits 256.0 MiB of memory" in advice(URL, 256 << 20, downloads_allowed=True)
