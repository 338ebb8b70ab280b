"""The estimate that a server makes from headers, against what the runtimes then take."""

import json
import shutil

import pytest

from stoker.models.footprint import estimate
from stoker.models.reader import open_checkpoint, summarize
from stoker.options import EngineOptions
from stoker.server.models.memory import MemoryEstimate
from tests.runtimes.contract.onnx_exports import write_export
from tests.runtimes.forward import load
from tests.runtimes.native.families.oracle import write_variant


def test_the_memory_that_is_promised_for_a_context_holds_it(model):
    options = EngineOptions(runtime=model.runtime, context=512)
    promised = MemoryEstimate("a", estimate(open_checkpoint(model.path), options), options).kv_for(512)
    runtime = model.load(kv_memory=promised, speculate="auto")
    assert runtime.capabilities.context == 512


@pytest.mark.parametrize("name", ["phi3", "gemma3", "gemma4", "gemma4_moe", "qwen3_5"])
def test_windowed_and_recurrent_layers_are_estimated_as_they_are_stored(tmp_path, name):
    footprint, runtime = estimate(open_checkpoint(write_variant(name, tmp_path)), EngineOptions()), load(tmp_path)
    for tokens in (32, 4096):
        assert footprint.kv_bytes(tokens) == pytest.approx(runtime.cost(tokens), rel=0.2)
    assert footprint.sequence_bytes == pytest.approx(runtime.cost(0), rel=0.2)


def test_gemma_3_is_known_from_the_little_that_its_config_states(tmp_path):
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024, "vocab_size": 256}
    config = write_variant("gemma3", tmp_path) / "config.json"
    config.write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    footprint = estimate(open_checkpoint(tmp_path), EngineOptions())
    assert (footprint.token_bytes, footprint.context) == (5 * 2 * 4 * 256 * 2, 131_072)


def test_of_several_exports_only_the_chosen_one_counts(tmp_path):
    graph = write_export("optimum", tmp_path) / "model.onnx"
    shutil.copy(graph, other := tmp_path / "model_q4.onnx")
    for path in (tmp_path, other):
        summary = summarize(path, EngineOptions())
        assert summary.size == summary.footprint.weights == graph.stat().st_size
