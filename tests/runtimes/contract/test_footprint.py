"""Compares the memory estimate, which reads only headers, with what the runtimes take."""

import json
import shutil

import pytest

from stoker.models.families import DECODERS, ENCODERS
from stoker.models.footprint import estimate
from stoker.models.reader import open_checkpoint, summarize
from stoker.options import EngineOptions
from stoker.runtimes.loading import load_pooler
from stoker.server.models.memory import MemoryEstimate
from tests.checkpoints import write_tiny
from tests.runtimes.contract.onnx_exports import write_export
from tests.runtimes.forward import load
from tests.runtimes.native.families.gguf_writer import convert, plain_vocabulary, write
from tests.runtimes.native.families.oracle import VARIANTS, write_variant
from tests.runtimes.native.families.pooling import write_pooler
from tests.runtimes.native.families.tiny import FAMILIES, FULL, LINEAR, SLIDING, VOCAB, seeded_tensors, text_config
from tests.runtimes.native.families.whisper import write_whisper


def test_the_kv_memory_estimated_for_a_context_holds_it(model):
    options = EngineOptions(runtime=model.runtime, context=512, **model.subject.options)
    kv_memory = MemoryEstimate("a", estimate(open_checkpoint(model.path), options), options).kv_for(512)
    runtime = model.load(kv_memory=kv_memory, speculate="auto")
    assert runtime.capabilities.context == 512


ENCODER_VARIANTS = {
    "bert": "bert_ragged",
    "distilbert": "distilbert_max",
    "roberta": "roberta_mean",
    "xlm-roberta": "xlm-roberta_rerank",
    "mpnet": "mpnet_dense",
    "nomic_bert": "nomic_bert_mean",
    "modernbert": "modernbert_rerank",
    "gemma-embedding": "gemma_dense",
}


def assert_exact(path, **options):
    footprint = estimate(open_checkpoint(path), EngineOptions(runtime="native", **options))
    runtime = load(path, threads=1, kv_memory=1 << 26, **options)
    for tokens in (0, 32, 4096):
        assert footprint.kv_bytes(tokens) == runtime.cost(tokens)
    assert options.get("context", footprint.context) == runtime.capabilities.context


def test_the_tests_below_cover_every_family():
    assert {"llama", "whisper"} | {text_config(name)["model_type"] for name in FAMILIES} == set(DECODERS)
    assert set(ENCODER_VARIANTS) == set(ENCODERS)


def test_a_speech_models_kv_estimate_is_exact(tmp_path):
    assert_exact(write_whisper(tmp_path), device="cpu")


@pytest.mark.parametrize("name", ["llama", *VARIANTS])
def test_a_decoders_kv_estimate_is_exact(tmp_path, name):
    path = write_tiny(tmp_path) if name == "llama" else write_variant(name, tmp_path)
    for options in ({}, {"kv_bits": 16, "speculate": "off"}, {"context": 32}):  # the last is within every window
        assert_exact(path, **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_gguf_files_kv_estimate_is_exact(tmp_path, name):
    config = text_config(name)
    metadata, tensors = convert(config, seeded_tensors(config))
    assert_exact(write(tmp_path / "tiny.gguf", metadata | plain_vocabulary(VOCAB), tensors))


@pytest.mark.parametrize("variant", ENCODER_VARIANTS.values())
def test_an_encoders_kv_estimate_is_exact(tmp_path, variant):
    checkpoint = open_checkpoint(write_pooler(variant, tmp_path))
    graph = load_pooler(checkpoint, EngineOptions(threads=1))._encoder._graph
    assert estimate(checkpoint, EngineOptions()).kv_bytes(32) == graph.block_bytes


def test_an_unknown_family_is_estimated_from_the_common_keys(tmp_path):
    config = text_config("qwen3_5", model_type="unknown", sliding_window=40, layer_types=[FULL, "new", SLIDING, LINEAR])
    (write_tiny(tmp_path) / "config.json").write_text(json.dumps(config))
    footprint = estimate(open_checkpoint(tmp_path), EngineOptions(runtime="native"))
    layer_bytes = 2 * 2 * 64 * 2
    assert (footprint.token_bytes, footprint.context) == (2 * layer_bytes, 4096)
    assert footprint.sequence_bytes > 40 * layer_bytes + 4 * 32 * 32 * 4


def test_keys_that_a_config_omits_take_the_familys_defaults(tmp_path):
    text = {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024, "vocab_size": 256}
    config = write_variant("gemma3", tmp_path) / "config.json"
    config.write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    footprint = estimate(open_checkpoint(tmp_path), EngineOptions(kv_bits=16))
    assert (footprint.token_bytes, footprint.context) == (5 * 2 * 4 * 256 * 2, 131_072)


def test_of_several_exports_only_the_chosen_one_counts(tmp_path):
    graph = write_export("optimum", tmp_path) / "model.onnx"
    shutil.copy(graph, other := tmp_path / "model_q4.onnx")
    for path in (tmp_path, other):
        summary = summarize(path, EngineOptions())
        assert summary.size == summary.footprint.weights == graph.stat().st_size
