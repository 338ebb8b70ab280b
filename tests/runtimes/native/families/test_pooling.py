"""Models that embed or rerank, against fp32 transformers and sentence-transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from stoker.errors import ModelError
from stoker.models.hub.locate import locate
from stoker.models.pooling import Pooling, read_pooling
from stoker.models.reader import open_checkpoint
from stoker.models.tokenizers.loading import folder_tokenizer
from stoker.options import EngineOptions
from stoker.runtimes.base import PoolInput
from stoker.runtimes.loading import load_pooler
from stoker.runtimes.native.dry_run import graph_refusal
from stoker.runtimes.native.pooling import check_pooler
from tests.runtimes.native.families import encoder_oracle as oracle
from tests.runtimes.native.families.pooling import TEXTS, VARIANTS, inputs_of, write_modules, write_pooler
from tests.runtimes.native.families.tiny import write_family
from tests.runtimes.native.families.tiny_encoders import TRANSFORMERS_KEYS

expected = dict(np.load(oracle.POOLED))


def load(path, **options):
    return load_pooler(open_checkpoint(path), EngineOptions(**{"threads": 1, "kv_memory": 1 << 24} | options))


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_and_mode_in_any_batch(tmp_path, variant):
    path, inputs = write_pooler(variant, tmp_path), inputs_of(variant)
    assert graph_refusal(path) == ""
    pooler = load(path, weights="bf16")
    assert pooler.task == ("rerank" if "rerank" in variant else "embed")
    np.testing.assert_allclose(pooler.pool(inputs), expected[variant], atol=0.003 * np.abs(expected[variant]).max())

    pooler = load(path)
    alone = np.concatenate([pooler.pool([text]) for text in inputs])
    order = np.random.default_rng(0).integers(0, len(inputs), 25)
    assert np.array_equal(load(path, threads=3).pool([inputs[index] for index in order]), alone[order])


def test_a_decoder_embeds_more_inputs_than_its_memory_holds_at_once(tmp_path):
    path, inputs = write_pooler("qwen3_last", tmp_path), [PoolInput(tokens) for tokens in TEXTS[:3] * 9]
    assert np.array_equal(load(path, kv_memory=3 << 14).pool(inputs), load(path).pool(inputs))


@pytest.mark.parametrize("name", oracle.EMBEDDERS[1:])  # the first, and the reranker, are tested through the library
def test_real_embedders_at_the_default_weights(name):
    encode = folder_tokenizer(path := locate(name).path).encode
    vectors = load(path).pool([PoolInput(encode(f"[CLS]{text}[SEP]")) for text in oracle.PASSAGES])
    np.testing.assert_allclose((vectors * expected[name.replace("/", "--")]).sum(axis=1), 1, atol=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("name", oracle.LARGE_EMBEDDERS)
def test_larger_real_embedders(name):
    tokenizer = folder_tokenizer(path := locate(name).path)
    (before, after), _ = tokenizer.special_ids_around(1)
    vectors = load(path).pool([PoolInput(before + ids + after) for ids in tokenizer.encode_batch(oracle.PASSAGES)])
    np.testing.assert_allclose((vectors * expected[name.replace("/", "--")]).sum(axis=1), 1, atol=0.002)


def test_pooling_settings_are_read_from_the_sentence_transformers_files(tmp_path):
    def read(**files):
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return read_pooling(open_checkpoint(tmp_path))

    write_pooler("roberta_mean", tmp_path)
    assert read() == Pooling(task="embed", dimensions=64, max_tokens=298, modes=("mean",))
    assert read(tokenizer_config={"model_max_length": 10**30}).max_tokens == 298
    assert read(tokenizer_config={"model_max_length": 99, "do_lower_case": True}) == Pooling(
        task="embed", dimensions=64, max_tokens=99, modes=("mean",)
    )
    assert read(
        sentence_bert_config={"max_seq_length": 128, "do_lower_case": True},
        config_sentence_transformers={"prompts": {"query": "Q: ", "document": ""}, "default_prompt_name": "query"},
        **{"1_Pooling/config": {"pooling_mode": ["max", "cls"]}},
    ) == Pooling(task="embed", dimensions=128, max_tokens=128, modes=("max", "cls"), lower_case=True, prompt="Q: ")
    (tmp_path / "modules.json").unlink()
    assert read().modes == ("mean",)
    assert read_pooling(open_checkpoint(write_family("qwen3", tmp_path / "chat"))) is None


def test_the_context_is_the_checkpoints_unless_the_option_sets_it(tmp_path):
    (write_pooler("bert_mean", tmp_path) / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    assert [load(tmp_path, context=context).capabilities.context for context in (None, 300)] == [8, 300]
    with pytest.raises(ModelError, match="more than the model's 300 tokens"):
        load(tmp_path, context=301)
    for tokens in ([], [3] * 9):
        with pytest.raises(ValueError, match="1 to 8 tokens"):
            load(tmp_path).pool([PoolInput(tokens)])


@pytest.mark.parametrize(
    ("variant", "changes", "named"),
    [
        ("bert_mean", {"modes": ["weightedmean_tokens"]}, "weightedmean_tokens"),
        ("bert_mean", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert_mean", {"is_decoder": True}, "is_decoder"),
        ("bert_mean", {"hidden_act": "swish"}, "hidden_act"),
        ("bert_mean", {"num_hidden_layers": 1}, "encoder.layer.1"),
        ("bert_mean", {"model_type": "electra"}, "'electra' is not supported; supported to embed: bert"),
        ("nomic_bert_mean", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ("nomic_bert_mean", {"prenorm": True}, "prenorm"),
        ("nomic_bert_mean", {"rotary_emb_fraction": 0.5}, "rotary_emb_fraction"),
        ("modernbert_cls", {"layer_types": ["full_attention"]}, "layer_types"),
        ("mpnet_dense", {"relative_attention_num_buckets": 64}, "relative_attention_num_buckets"),
        ("gemma_dense", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("qwen3_yes_rerank", {"modules": [("LogitScore", {"true_token_id": 256})]}, "not all in its vocabulary"),
        ("qwen3_yes_rerank", {"model_type": "mistral"}, "no template for a query and a document"),
        ("bert_rerank", {"id2label": {"0": "no", "1": "yes"}}, "id2label"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, variant, changes, named):
    with pytest.raises(ModelError, match=named):
        load(write_pooler(variant, tmp_path, **changes))


def test_another_module_or_runtime_is_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match="native runtime"):
        load(write_pooler("bert_mean", tmp_path), runtime="onnx")
    write_modules(tmp_path, ["Transformer", "Pooling", "LSTM", "Normalize"])
    with pytest.raises(ModelError, match="LSTM"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"activation_function": "torch.nn.modules.activation.Mish"}, "activation_function"),
        ({"use_residual": True}, "use_residual"),
        ({"module_input_name": "token_embeddings"}, "module_input_name"),
        ({"module_output_name": "scores"}, "last module"),
        ({"out_features": 1 << 30}, "2_Dense/model.safetensors: tensor linear.weight has the shape"),
        ({"bias": True}, "linear.bias is missing"),
        (None, "2_Dense/model.safetensors is missing"),
    ],
)
def test_an_odd_dense_module_is_refused_by_name(tmp_path, changes, named):
    file = write_pooler("gemma_dense", tmp_path) / "2_Dense/config.json"
    if changes:
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    else:
        file.with_name("model.safetensors").unlink()
    checkpoint = open_checkpoint(tmp_path)
    with pytest.raises(ModelError, match=named):
        load(tmp_path)
    with pytest.raises(ModelError, match=named):
        check_pooler(checkpoint, EngineOptions(), read_pooling(checkpoint))


def test_a_changed_dense_module_is_packed_again(tmp_path):
    path, inputs = write_pooler("gemma_dense", tmp_path), inputs_of("gemma_dense")[:2]
    before, file = load(path).pool(inputs), path / "3_Dense/model.safetensors"
    save_file({name: -values for name, values in load_file(file).items()}, file)
    assert np.array_equal(load(path).pool(inputs), -before)


def test_nomic_bert_with_the_keys_of_transformers(tmp_path):
    path, inputs = write_pooler("nomic_bert_mean", tmp_path), inputs_of("nomic_bert_mean")
    pooler = load(path)
    config = {"model_type": "nomic_bert", "vocab_size": 256} | TRANSFORMERS_KEYS["nomic_bert"]
    (path / "config.json").write_text(json.dumps(config))
    assert np.array_equal(load(path).pool(inputs), pooler.pool(inputs))
    assert load(path).capabilities.context == pooler.capabilities.context == 2048


def test_the_shortest_texts_which_quantization_hurts_most():
    path, marks = locate(oracle.EMBEDDERS[0]).path, range(999, 1037)  # punctuation and digits
    inputs = [PoolInput([101, mark, 102]) for mark in marks]
    assert (load(path).pool(inputs) * load(path, weights="bf16").pool(inputs)).sum(axis=1).min() > 0.998
