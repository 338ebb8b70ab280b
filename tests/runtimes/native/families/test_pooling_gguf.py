"""GGUF files that embed or rerank, against their sources and llama.cpp."""

import numpy as np
import pytest

from stoker.errors import ModelError
from stoker.models.pooling import read_pooling
from stoker.models.reader import open_checkpoint, summarize
from stoker.options import EngineOptions
from stoker.runtimes.base import PoolInput
from stoker.runtimes.native.dry_run import graph_refusal
from tests.checkpoints import write_gguf, write_tiny
from tests.extras import need
from tests.runtimes.native.families.gguf_writer import write
from tests.runtimes.native.families.pooling import TEXTS, write_pooler
from tests.runtimes.native.families.pooling_gguf import convert_pooler
from tests.runtimes.native.families.test_pooling import expected, load

EMBEDDERS = ["bert_mean", "bert_cls", "roberta_mean", "nomic_bert_mean", "modernbert_cls", "gemma_dense", "qwen3_last"]
RERANKERS = ["xlm-roberta_rerank", "modernbert_rerank", "qwen3_yes_rerank"]
ROWS = [0, 2, 3]  # The other text has RoBERTa's padding token, which a GGUF file does not skip.
INPUTS = [PoolInput(TEXTS[row]) for row in ROWS]


def converted(variant, folder, kind="F32", edit=None):
    metadata, tensors = convert_pooler(write_pooler(variant, folder / "source"))
    if edit:
        edit(metadata, tensors)
    return write(folder / "tiny.gguf", metadata, tensors, kind)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("variant", [*EMBEDDERS, *RERANKERS, "distilbert_rerank"])
def test_a_file_gives_the_results_of_its_source(tmp_path, variant):
    pooler, wanted = load(file := converted(variant, tmp_path)), expected[variant][ROWS]
    assert graph_refusal(file) == ""
    assert pooler.task == ("embed" if variant in EMBEDDERS else "rerank")
    wanted = unit(wanted) if variant in EMBEDDERS else wanted
    np.testing.assert_allclose(pooler.pool(INPUTS), wanted, atol=0.003 * np.abs(wanted).max())


@pytest.mark.parametrize("variant", [*EMBEDDERS, *RERANKERS])
def test_llama_cpp_agrees(tmp_path, variant):
    need("llama_cpp", "llamacpp")
    from tests.runtimes.native.families.llamacpp_pooler import LlamaCppPooler

    reranks = variant in RERANKERS
    file = converted(variant, tmp_path, "F32" if reranks else "Q8_0")
    ours = load(file).pool(INPUTS)
    theirs = LlamaCppPooler(file).pool([text.tokens for text in INPUTS], ours.shape[1], reranks=reranks)
    if reranks:  # For two labels it returns the first one's probability.
        np.testing.assert_allclose(1 / (1 + np.exp(-ours)) if "yes" in variant else ours, theirs, atol=0.005)
    else:
        assert (ours * unit(theirs)).sum(axis=1).min() > 0.998


def test_a_decoder_with_a_pooling_type_is_not_served_for_chat(tmp_path):
    def read(kind):
        file = tmp_path / f"{kind}.gguf"
        write_gguf(write_tiny(tmp_path), file, edit=lambda writer: writer.add_uint32("llama.pooling_type", kind))
        return read_pooling(open_checkpoint(file))

    assert read(0) is None
    assert (read(3).task, read(3).modes) == ("embed", ("lasttoken",))


def test_a_reranker_that_was_converted_as_a_chat_model_is_known_by_its_name(tmp_path):
    def edit(metadata, tensors):
        del tensors["cls.output.weight"], metadata["qwen3.pooling_type"], metadata["tokenizer.chat_template.rerank"]
        metadata["general.name"] = "Qwen3 Reranker 0.6B"

    summary = summarize(converted("qwen3_yes_rerank", tmp_path, edit=edit), EngineOptions())
    assert (summary.task, summary.also_reranks) == ("generate", True)


def test_ollamas_layout_of_embedding_gemma(tmp_path):
    def edit(metadata, tensors):
        for key in list(metadata):
            metadata[key.replace("gemma-embedding", "gemma3")] = metadata.pop(key)
        metadata["general.architecture"] = "gemma3"
        for old, new in {"dense_2": "dense.0", "dense_3": "dense.1", "output_norm": "norm"}.items():
            tensors[f"{new}.weight"] = tensors.pop(f"{old}.weight")

    found = load(converted("gemma_dense", tmp_path, edit=edit)).pool(INPUTS)
    assert np.array_equal(found, load(converted("gemma_dense", tmp_path)).pool(INPUTS))


def test_ollamas_keys_of_bert(tmp_path):
    key = "tokenizer.ggml.precompiled_charsmap"
    changes = {"bert.normalize_embeddings": True, key: list("AQL/")}
    checkpoint = open_checkpoint(converted("bert_mean", tmp_path, edit=lambda metadata, _: metadata.update(changes)))
    assert (checkpoint.unsupported, checkpoint.metadata[key]) == ("", [1, 2, 255])


def test_embedding_gemma_without_its_dense_layers_gets_a_warning(tmp_path, caplog):
    load(converted("gemma_dense", tmp_path))
    assert "dense-modules" not in caplog.text
    load(converted("gemma_dense", tmp_path, edit=lambda _, tensors: [tensors.pop(f"dense_{n}.weight") for n in "23"]))
    assert "without --sentence-transformers-dense-modules" in caplog.text


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("bert_rerank", {}, "dropped this reranker's pooler"),
        ("bert_mean", {"general.architecture": "jina-bert-v2"}, "'jina-bert-v2' is not supported"),
        ("bert_mean", {"bert.pooling_type": 9}, "pooling_type 9"),
        ("bert_mean", {"bert.pooling_type": [1]}, "pooling_type"),
        ("bert_mean", {"bert.pooling_type": 4}, "pooler.dense.weight is missing"),
        ("bert_mean", {"bert.attention.causal": True}, "attention.causal"),
        ("nomic_bert_mean", {"nomic-bert.pooling_type": 4}, "no classifier"),
        ("modernbert_rerank", {"modern-bert.classifier.output_labels": ["a", "b", "c"]}, "output_labels"),
        ("modernbert_rerank", {"modern-bert.classifier.pooling_type": 3}, "classifier_pooling"),
        ("qwen3_yes_rerank", {"tokenizer.chat_template.rerank": "{query}"}, "rerank template"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, variant, changes, named):
    with pytest.raises(ModelError, match=named):
        load(converted(variant, tmp_path, edit=lambda metadata, _: metadata.update(changes)))
