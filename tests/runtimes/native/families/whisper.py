"""Tiny Whisper checkpoints, and the inputs of their expected values."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from stoker.runtimes.base import InputEmbeds, Span
from stoker.runtimes.native.self_test.data import random_floats
from tests.runtimes.native.families.tiny_tensors import Seeded

EXPECTED = Path(__file__).parents[3] / "data" / "whisper.npz"
END, START, TRANSCRIBE, NO_TIMESTAMPS = 90, 91, 95, 99
PROMPT = [START, START + 1, TRANSCRIBE]
AUDIO_POSITIONS = 288
_CONFIG = {
    "architectures": ["WhisperForConditionalGeneration"],
    "model_type": "whisper",
    "is_encoder_decoder": True,
    "vocab_size": 371,
    "d_model": 64,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 96,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 128,
    "num_mel_bins": 80,
    "max_source_positions": 270,  # These are more than a segment of keys, and end inside a KV block.
    "max_target_positions": 64,
    "decoder_start_token_id": START,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), END),
}
GENERATION = {"no_timestamps_token_id": NO_TIMESTAMPS, "max_initial_timestamp_index": 50, "suppress_tokens": [1, 2, 7]}
VARIANTS = {
    "whisper": {},
    # As in turbo, the decoder is the shorter part, and `num_hidden_layers` counts the encoder's layers.
    "whisper_turbo": {
        "num_mel_bins": 128,
        "encoder_layers": 3,
        "num_hidden_layers": 3,
        "decoder_layers": 1,
        "encoder_attention_heads": 4,
    },
}


def write_whisper(folder, variant="whisper", **changes):
    config = _CONFIG | VARIANTS[variant] | changes
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(GENERATION))
    save_file(_tensors(config), folder / "model.safetensors", {"format": "pt"})
    return folder


def _tensors(config):
    tensors, width = Seeded(), config["d_model"]
    for name, channels in [("conv1", config["num_mel_bins"]), ("conv2", width)]:
        tensors.add(f"model.encoder.{name}.weight", (width, channels, 3), 0.15)
        tensors.add(f"model.encoder.{name}.bias", width, 0.3)
    tensors.add("model.decoder.embed_tokens.weight", (config["vocab_size"], width), 0.3)
    tensors["model.decoder.embed_tokens.weight"][:END] *= 1.5  # Otherwise the many timestamps would always win.
    for stack, positions in [("encoder", "max_source_positions"), ("decoder", "max_target_positions")]:
        tensors.add(f"model.{stack}.embed_positions.weight", (config[positions], width), 1.5)
        tensors.layer_norm(f"model.{stack}.layer_norm", width)
        for index in range(config[f"{stack}_layers"]):
            layer, inner = f"model.{stack}.layers.{index}", config[f"{stack}_ffn_dim"]
            for module in ["self_attn"] + ["encoder_attn"] * (stack == "decoder"):
                tensors.layer_norm(f"{layer}.{module}_layer_norm", width)
                for name in ("q", "k", "v", "out"):
                    tensors.linear(f"{layer}.{module}.{name}_proj", width, width, 1.4, bias=name != "k")
            tensors.layer_norm(f"{layer}.final_layer_norm", width)
            tensors.linear(f"{layer}.fc1", inner, width, bias=True)
            tensors.linear(f"{layer}.fc2", width, inner, bias=True)
    return tensors


def sound(seed=0, count=80_000):
    """Returns a rising sawtooth wave in fading noise. Its bits are the same on every machine."""
    times = np.arange(count)
    wave = times * times // (400 + 50 * seed) % 1000 / 1000 - 0.5
    return (wave / 2 + random_floats(f"sound {seed}", count) * (count - times) / (8 * count)).astype(np.float32)


def logits_after(runtime, samples, tokens):
    """Returns the logits that follow each of the decoder's tokens."""
    encoder = runtime.start_encoder(samples)
    encoder.advance(encoder.tokens_left)
    state, ids = runtime.new_state(), [0] * len(encoder.output) + list(tokens)
    assert runtime.reserve(state, len(ids))
    logits = runtime.step([Span(state, ids, len(tokens), input_embeds=[InputEmbeds(0, encoder.output)])]).copy()
    runtime.free(state)
    return logits
