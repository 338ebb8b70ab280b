"""What the families with latent attention have beyond the common tests."""

import numpy as np
import pytest

from stoker.errors import ModelError
from stoker.models.reader import open_checkpoint
from stoker.runtimes.base import InputEmbeds, Span
from tests.runtimes.forward import forward, load
from tests.runtimes.native.families.gguf_writer import write
from tests.runtimes.native.families.test_gguf import TOKENS, converted, distance, logits
from tests.runtimes.native.families.tiny import seeded_tensors, text_config, write_family

GLM = "glm4_moe_lite"


def test_the_cache_holds_each_latent_and_rope_key_once_in_16_bits(tmp_path, caplog):
    runtime = load(write_family(GLM, tmp_path), kv_bits=8, threads=1)
    assert runtime.cost(32) == 32 * 2 * (64 + 32) * 2
    assert "kv_bits 8 is not used" in caplog.text


@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3"])
def test_quantized_files_of_older_and_newer_converters(tmp_path, name):
    exact, quantized = (write(tmp_path / f"{kind}.gguf", *converted(name), kind) for kind in ("F32", "Q8_0"))
    expected = logits(exact)
    assert 0 < np.median(np.abs(logits(quantized) - expected).mean(axis=1)) / expected.std() < 0.08


def test_a_file_that_names_no_scoring_function_has_sigmoid_scores_if_it_has_a_selection_bias(tmp_path):
    metadata, tensors = converted(GLM)
    expected = logits(write(tmp_path / "named.gguf", metadata, tensors))
    del metadata["deepseek2.expert_gating_func"]
    np.testing.assert_array_equal(logits(write(tmp_path / "unnamed.gguf", metadata, tensors)), expected)


def test_ollamas_conversion_of_glm(tmp_path):
    metadata, tensors = converted(GLM)
    keys = {key.replace("deepseek2", "glm4moelite"): value for key, value in metadata.items()}
    for key in ("glm4moelite.attention.key_length", "glm4moelite.attention.value_length"):
        keys[key], keys[f"{key}_mla"] = keys[f"{key}_mla"], keys[key]
    keys["glm4moelite.attention.head_count_kv"] = keys["glm4moelite.attention.head_count"]
    file = write(tmp_path / "ollama.gguf", keys | {"general.architecture": "glm4moelite"}, tensors)
    usual = write(tmp_path / "tiny.gguf", metadata, tensors)
    np.testing.assert_array_equal(logits(file, TOKENS[:20]), logits(usual, TOKENS[:20]))
    assert open_checkpoint(file).metadata["tokenizer.ggml.pre"] == "glm4"


def test_a_separate_mtp_head_is_loaded_only_when_asked_for(tmp_path, caplog):
    metadata, tensors = converted(GLM)
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("blk.2.")}
    write(tmp_path / "mtp-glm-F32.gguf", metadata, head)
    keys = {"deepseek2.block_count": 2, "deepseek2.nextn_predict_layers": 0}
    model = write(tmp_path / "glm-F32.gguf", metadata | keys, tensors)
    runtimes = [load(model, speculate=mode, context=64, threads=1) for mode in ("auto", "mtp")]
    assert [runtime.capabilities.has_mtp for runtime in runtimes] == [False, True]
    assert "cannot be the MTP head" not in caplog.text


@pytest.mark.parametrize("format", ["safetensors", "gguf"])
def test_the_mtp_head_is_one_more_layer_over_tokens_and_hidden_states(tmp_path, format):
    path = write(tmp_path / "tiny.gguf", *converted(GLM)) if format == "gguf" else write_family(GLM, tmp_path)
    options = {"context": 64, "threads": 1}
    runtime = load(path, speculate="mtp", **options, **({} if format == "gguf" else {"weights": "bf16"}))
    state, tensors = runtime.new_state(), seeded_tensors(text_config(GLM))
    assert runtime.reserve(state, 21)
    states = np.linalg.lstsq(tensors["lm_head.weight"], forward(runtime, TOKENS[:20], state).T)[0].T
    found = runtime.predict([state], [TOKENS[20]], 0)

    head = {name.removeprefix("model.layers.2."): values for name, values in tensors.items() if "layers.2." in name}
    inputs = {"enorm": tensors["model.embed_tokens.weight"][TOKENS[1:21]], "hnorm": states}
    normed = [x / np.sqrt((x * x).mean(1, keepdims=True)) * head[f"{name}.weight"] for name, x in inputs.items()]
    rows = (np.hstack(normed) @ head["eh_proj.weight"].T).astype(np.float32)

    def use_the_head(own):
        own |= {f"model.layers.0.{name}": head[name] for name in head if f"model.layers.0.{name}" in own}
        own["model.norm.weight"] = head["shared_head.norm.weight"]

    folder = write_family(GLM, tmp_path / "layer", edit=use_the_head, num_hidden_layers=1, first_k_dense_replace=0)
    layer = load(folder, weights="bf16", **options)
    assert not layer.capabilities.has_mtp
    state = layer.new_state()
    assert layer.reserve(state, 20)
    assert distance(found, layer.step([Span(state, TOKENS[:20], 1, input_embeds=[InputEmbeds(0, rows)])])) < 0.002


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_lora_rank": 1024}, "kv_lora_rank"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"n_group": 3}, "equal groups"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"routed_scaling_factor": 1e308}, "routed_scaling_factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 1e-320}}, "beta_fast"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "mscale_all_dim": float("nan")}}, "mscale_all_dim"),
    ],
)
def test_a_config_that_cannot_run_is_refused(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        load(write_family("deepseek_v3", tmp_path, **changes))


@pytest.mark.parametrize(
    ("key", "value"), [("expert_gating_func", 4), ("attention.value_length", 32), ("attention.temperature_scale", 0.1)]
)
def test_metadata_that_cannot_run_is_refused(tmp_path, key, value):
    metadata, tensors = converted("deepseek_v3")
    with pytest.raises(ModelError, match=key):
        load(write(tmp_path / "tiny.gguf", metadata | {f"deepseek2.{key}": value}, tensors))
