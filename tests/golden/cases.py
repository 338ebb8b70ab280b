"""Tiny models of every family and weight format, whose results are reduced to hashes of their bits.

A case is a function of an empty folder. It imports no HTTP client, since that takes long under emulation.
"""

import json
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from safetensors.numpy import load_file, save_file

from stoker.engine.engine import Engine
from stoker.engine.grammar.compiler import GrammarCompiler
from stoker.engine.multimodal import normalized
from stoker.images.processors import read_processor
from stoker.models.reader import open_checkpoint
from stoker.models.tensors import QUANT_BLOCKS
from stoker.models.tokenizers.gguf import gguf_tokenizer
from stoker.options import EngineOptions
from stoker.runtimes.base import InputEmbeds, PoolInput, Span
from stoker.runtimes.loading import load_pooler
from stoker.runtimes.native.self_test.data import hash_arrays, random_bytes, random_floats, random_matrix
from tests.engine.driving import request, run_one
from tests.oracle import TINY_VARIANTS
from tests.runtimes.forward import load
from tests.runtimes.native.families import gguf_writer, oracle, pooling, tiny, vision, vision_any_size, whisper
from tests.runtimes.native.families.tiny_tensors import Seeded

RECORDED = Path(__file__).with_name("hashes.json")
TOKENS = random_bytes("tokens", 600).tolist()
# The tokens of each step. The long run fills three segments of attention's keys, and wraps the windows' rings.
LONG, SHORT = [250, 3, 1, 1, 1, 1, 256, 19, 2, 1], [70, 5, 1]
_OPTIONS = {"threads": 1, "kv_memory": 1 << 25}
_LLAMA = {"model_type": "llama"}
_WIDE = _LLAMA | {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_hidden_layers": 1}

_BIAS = {"logit_bias": dict.fromkeys(range(6), 9.0)}  # The tokens from "!" to "&" then repeat, as penalties need.
_DRY = _BIAS | {"dry_multiplier": 4.5, "dry_allowed_length": 1}
SAMPLERS = {
    "default": {},
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 1.3},
    "top_k": {"top_k": 7},
    "top_p": {"top_p": 0.6},
    "min_p": {"min_p": 0.2},
    "penalties": _BIAS | {"repetition_penalty": 1.7, "frequency_penalty": 0.9, "presence_penalty": 0.7},
    "repeat_last_n": _BIAS | {"repetition_penalty": 1.7, "repeat_last_n": 6},
    "dry": _DRY | {"dry_base": 1.3, "dry_penalty_last_n": 20, "dry_sequence_breakers": []},
    "dry_breakers": _DRY | {"dry_sequence_breakers": ["$"]},
    "typical_p": {"typical_p": 0.5},
    "tfs_z": {"tfs_z": 0.7},
    "top_n_sigma": {"top_n_sigma": 1.1},
    "xtc": {"xtc_probability": 0.5, "xtc_threshold": 0.02},
    "dynatemp": {"dynatemp_range": 0.8, "dynatemp_exponent": 1.6},
    "bad_words": _BIAS | {"bad_words": ["$", "&"]},
    "logit_bias": _BIAS,
    "grammar": {"regex": "[a-m0-4]+"},
}


def _add_portable(tensors, name, shape, spread, mean=0.0):
    # The spread may come from libm's `pow`, so it is rounded.
    tensors[name] = np.float32(mean) + np.float16(spread * 1.75) * random_floats(name, *np.atleast_1d(shape))


# The other tests' weights are normally distributed, which takes libm's `log`.
portable_weights = mock.patch.object(Seeded, "add", _add_portable)


def _logits(runtime, steps, input_embeds=()):
    """Yields the logits of each step's last tokens, and then those of the MTP head."""
    state, start = runtime.new_state(), 0
    assert runtime.reserve(state, sum(steps) + 3)
    for count in steps:
        span = Span(state, TOKENS[start : start + count], min(count, 9), input_embeds=() if start else input_embeds)
        yield runtime.step([span])
        start += count
    for ahead in range(3 * runtime.capabilities.has_mtp):
        yield runtime.predict([state], [TOKENS[start + ahead]], ahead)
    runtime.free(state)


def _reply(engine, prompt, count, **fields):
    """Returns the hash of the sampled tokens, with their logprobs and those of the prompt."""
    outcome = run_one(engine, request("a", prompt, count, score_from=0, top=3, **fields))
    assert len(outcome.tokens) == count
    return hash_arrays([np.array(outcome.tokens), *map(np.hstack, outcome.scores + outcome.prompt_scores[1:])])


def _decoder(path, steps, **options):
    runtime = load(path, **_OPTIONS, **options)
    return {
        "logits": hash_arrays(_logits(runtime, steps)),
        "tokens": _reply(Engine(runtime, frozenset()), TOKENS[:4], 8),
    }


def from_safetensors(family, changes, steps, folder, *, dtype=np.float32, **options):
    file = tiny.write_family(family, folder, **changes) / "model.safetensors"
    save_file({name: values.astype(dtype) for name, values in load_file(file).items()}, file)
    return _decoder(folder, steps, **options)


def from_gguf(family, changes, steps, folder, *, format, **options):
    config = tiny.text_config(family, **changes)
    metadata, tensors = gguf_writer.convert(config, tiny.seeded_tensors(config))
    for name in tensors:
        if name.endswith("ssm_a"):  # The converter computes these with numpy's `exp`.
            tensors[name] = -np.abs(random_floats(name, len(tensors[name])))

    def encode(values, kind):
        if kind.name == "F32":
            return values
        return random_matrix(hash_arrays([values]), kind.name, values.size // values.shape[-1], values.shape[-1])

    metadata |= gguf_writer.plain_vocabulary(tiny.VOCAB)
    return _decoder(gguf_writer.write(folder / "tiny.gguf", metadata, tensors, format, encode), steps, **options)


def pooler(variant, folder, **options):
    model = load_pooler(open_checkpoint(pooling.write_pooler(variant, folder)), EngineOptions(**_OPTIONS, **options))
    inputs = [PoolInput(TOKENS[:count], count // 3 if "rerank" in variant else 0) for count in (1, 33, 290)]
    return {"vectors": hash_arrays([model.pool(inputs)])}


def image(family, folder, **options):
    """An image is cut into tiles, and the last tile is encoded and put into a prompt."""
    runtime = load(vision.WRITERS[family](folder), **_OPTIONS, **options)
    files = ("config", "preprocessor_config", "processor_config")
    config, *settings = (json.loads((folder / f"{name}.json").read_text()) for name in files)
    processor = read_processor(config["model_type"], *settings)
    picture = Image.fromarray(random_bytes("image", 90, 130, 3))
    tiles = processor.cut(picture, processor.layout(picture.size, False))
    rows = runtime.encode_tile(normalized(tiles[-1], processor.levels()))
    logits = _logits(runtime, SHORT, [InputEmbeds(5, rows, runtime.capabilities.vision.bidirectional)])
    return {"tiles": hash_arrays([tiles]), "embeddings": hash_arrays([rows]), "logits": hash_arrays(logits)}


def image_of_any_size(family, folder):
    """The tile has 3 by 5 tokens."""
    runtime = load(vision_any_size.WRITERS[family](folder), **_OPTIONS)
    channels, height, width = runtime.capabilities.vision.tile_shape
    rows = runtime.encode_tile(random_bytes("image", channels, 3 * height, 5 * width) / np.float32(255))
    logits = _logits(runtime, SHORT, [InputEmbeds(5, rows, runtime.capabilities.vision.bidirectional)])
    return {"embeddings": hash_arrays([rows]), "logits": hash_arrays(logits)}


def speech(folder, **options):
    runtime, samples = load(whisper.write_whisper(folder), device="cpu", **_OPTIONS, **options), whisper.sound()
    prompt = [0] * whisper.AUDIO_POSITIONS + whisper.PROMPT
    outcome = run_one(Engine(runtime, frozenset()), request("a", prompt, 30, audio=samples, temperature=2))
    return {
        "features": hash_arrays([runtime.log_mel(samples)]),
        "tokens": hash_arrays([np.array(outcome.tokens), *map(np.hstack, outcome.scores)]),
    }


def samplers(folder):
    """The vocabulary is no multiple of a vector's width."""
    size = 1003
    runtime = load(tiny.write_family("mistral", folder, vocab_size=size, num_hidden_layers=1), **_OPTIONS)
    grammars = GrammarCompiler(lambda: gguf_tokenizer(gguf_writer.plain_vocabulary(size)), size, frozenset())
    engine = Engine(runtime, frozenset(), grammars=grammars)
    return {name: _reply(engine, TOKENS[:8], 40, **fields) for name, fields in SAMPLERS.items()}


def _cases():
    decoders = {"llama": ("mistral", _LLAMA)} | {family: (family, {}) for family in tiny.FAMILIES}
    del decoders["qwen3_vl"]  # Without an image, it is Qwen3.
    for name, model in decoders.items():
        # The long run is slow under emulation, and the other families attend as one of these does.
        steps = LONG if name in ("llama", "mistral_window", "gemma4_moe", "qwen3_5") else SHORT
        yield f"{name} q8 kv8", partial(from_safetensors, *model, steps, weights="q8", kv_bits=8)
        if name != "mistral_window":  # GGUF has no key for Mistral's window.
            yield f"{name} F16 kv16", partial(from_gguf, *model, steps, format="F16", kv_bits=16)

    variants = {name: model for name, model in oracle.VARIANTS.items() if name not in tiny.FAMILIES}
    for name in ("wide_heads", "ragged", "linear", "dynamic", "llama3", "yarn"):
        variants[f"llama_{name}"] = ("mistral", _LLAMA | TINY_VARIANTS[name])
    for name, model in variants.items():
        yield f"{name} q4", partial(from_safetensors, *model, SHORT, weights="q4")

    for weights in ("q8", "q4", "bf16"):
        yield f"llama_wide {weights}", partial(from_safetensors, "mistral", _WIDE, SHORT, weights=weights)
    yield "llama_wide f16", partial(from_safetensors, "mistral", _WIDE, SHORT, dtype=np.float16, weights="bf16")
    for format in QUANT_BLOCKS:
        yield f"llama_wide {format}", partial(from_gguf, "mistral", _WIDE, SHORT, format=format)

    for variant in pooling.VARIANTS:
        yield f"{variant} q8", partial(pooler, variant, weights="q8")
    for weights in ("q4", "bf16"):
        yield f"bert_mean {weights}", partial(pooler, "bert_mean", weights=weights)
    for family in vision.WRITERS:
        for weights in ("q8", "bf16"):
            yield f"{family}_image {weights}", partial(image, family, weights=weights)
    for family in ("qwen3_vl", "gemma4", "gemma4_unified"):
        yield f"{family}_image q8", partial(image_of_any_size, family)
    for weights in ("q8", "bf16"):
        yield f"whisper {weights}", partial(speech, weights=weights)
    yield "samplers", samplers


CASES = {name: portable_weights(case) for name, case in _cases()}
