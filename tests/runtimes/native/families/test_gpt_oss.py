"""gpt-oss's files as they are published, and its Harmony format."""

import json

import numpy as np
import pytest

import stoker
from stoker.models.reader import open_checkpoint
from stoker.models.tokenizers.byte_level import byte_level_spec
from stoker.models.tokenizers.gguf import PRE_TOKENIZERS
from stoker.models.tokenizers.tokenizer import TOKEN_FLAGS
from tests.runtimes.native.families.gguf_writer import plain_vocabulary, write
from tests.runtimes.native.families.test_gguf import converted, distance, logits
from tests.runtimes.native.families.tiny import write_family
from tests.runtimes.native.families.tiny_models.gpt_oss import AS_PUBLISHED
from tests.text.families import OWN, QUESTION, REAL, tool

PLAIN = plain_vocabulary(258)
PIECES, MERGES = PLAIN["tokenizer.ggml.tokens"][:-1], PLAIN["tokenizer.ggml.merges"]
NAMES = ["startoftext", "endoftext", "return", "constrain", "channel", "start", "end", "message", "call"]
CONTROLS = [f"<|{name}|>" for name in NAMES]
IDS = dict(zip(NAMES, range(len(PIECES), len(PIECES) + len(NAMES)), strict=True))
TEMPLATE = REAL.get("openai-gpt-oss-120b", OWN["harmony"])


def test_a_file_without_the_key_for_truncating_yarn_has_the_published_frequencies(tmp_path):
    metadata, tensors = converted("gpt_oss")
    del metadata["gpt-oss.rope.scaling.yarn_truncate"]
    source = logits(write_family("gpt_oss", tmp_path, **AS_PUBLISHED), weights="bf16")
    assert distance(logits(write(tmp_path / "tiny.gguf", metadata, tensors)), source) < 0.001


def test_ollamas_conversion(tmp_path):
    metadata, tensors = converted("gpt_oss", **AS_PUBLISHED)
    absent = ("scaling.type", "yarn_truncate", "expert_feed_forward_length")
    keys = {key.replace("gpt-oss", "gptoss"): value for key, value in metadata.items() if not key.endswith(absent)}
    keys |= {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    renamed = {
        name.replace("attn_output", "attn_out")
        .replace("sinks.weight", "sinks")
        .replace("post_attention", "ffn"): values
        for name, values in tensors.items()
    }
    file = write(tmp_path / "ollama.gguf", keys, renamed)
    np.testing.assert_array_equal(logits(file), logits(write(tmp_path / "tiny.gguf", metadata, tensors)))
    assert open_checkpoint(file).metadata["tokenizer.ggml.pre"] == "gpt-4o"


def write_mxfp4(folder, *, dequantized=False):
    """Gives the experts random 4-bit weights, stored as OpenAI does, or as the floats that they stand for."""
    levels = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def edit(tensors):
        random = np.random.RandomState(0)
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, columns, rows = tensors.pop(name).shape
            codes = random.randint(0, 16, (count, rows, columns // 32, 32)).astype(np.uint8)
            powers = random.randint(-2, 1, codes.shape[:-1]) - (8 if "down" in name else 4)
            if dequantized:
                values = np.ldexp(np.r_[levels, -levels][codes], powers[..., None])
                tensors[name] = values.reshape(count, rows, columns).swapaxes(1, 2).copy()
            else:
                tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
                tensors[f"{name}_scales"] = (127 + powers).astype(np.uint8)

    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    quantization = None if dequantized else {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    return write_family("gpt_oss", folder, edit=edit, quantization_config=quantization, num_experts_per_tok=8)


def test_experts_in_mxfp4(tmp_path):
    """All experts are used, so that rounding cannot turn a near tie between two."""
    exact = logits(write_mxfp4(tmp_path / "floats", dequantized=True), weights="bf16")
    folder = write_mxfp4(tmp_path / "mxfp4")
    np.testing.assert_array_equal(logits(folder, weights="bf16"), exact)
    assert 0 < distance(logits(folder), exact) < 0.1


def with_tokenizer(folder):
    """Returns the model in both formats. As in the first published config, `<|call|>` is not listed as an end."""
    size = len(PIECES) + len(CONTROLS)
    write_family("gpt_oss", folder, vocab_size=size, eos_token_id=[IDS["return"], IDS["endoftext"]])
    tokenizer = byte_level_spec(PRE_TOKENIZERS["gpt-4o"].patterns, MERGES, ignore_merges=False)
    tokenizer["model"] |= {"type": "BPE", "vocab": {text: token for token, text in enumerate(PIECES)}}
    tokenizer["added_tokens"] = [
        {"id": token, "content": text, "special": True, **TOKEN_FLAGS}
        for token, text in enumerate(CONTROLS, len(PIECES))
    ]
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", **tokenizer}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|return|>", "chat_template": TEMPLATE}))

    metadata, tensors = converted("gpt_oss", vocab_size=size)
    vocabulary = {
        "pre": "gpt-4o",
        "tokens": PIECES + CONTROLS,
        "token_type": [1] * len(PIECES) + [3] * len(CONTROLS),
        "merges": MERGES,
        "bos_token_id": IDS["startoftext"],
        "eos_token_id": IDS["return"],
    }
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    return folder, write(folder / "tiny.gguf", metadata | {"tokenizer.chat_template": TEMPLATE}, tensors)


def test_a_call_ends_a_reply_and_the_end_of_a_message_does_not(tmp_path):
    for path in with_tokenizer(tmp_path):
        assert open_checkpoint(path).end_tokens == {IDS["return"], IDS["call"], IDS["endoftext"]}


@pytest.mark.slow
def test_both_formats_make_the_same_tool_call(tmp_path):
    replies = []
    for path in with_tokenizer(tmp_path):
        with stoker.load(path, threads=1, weights="bf16" if path.is_dir() else None) as model:
            tools = [tool("switch", strict=True, on={"type": "boolean"})]
            completion = model.chat(QUESTION, tools=tools, tool_choice="required", thinking=False, temperature=0)
            replies.append(completion.result())
    for reply in replies:
        assert [(call.name, list(call.arguments)) for call in reply.tool_calls] == [("switch", ["on"])]
        assert reply.finish_reason == "tool_calls"
    assert replies[0].usage == replies[1].usage
