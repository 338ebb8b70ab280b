"""Whisper's encoder and decoder.

The decoder has one KV cache for each layer. Its first positions hold the keys and values that cross-attention reads,
which a second section computes from the encoder's output. Self-attention reads the positions after those.
"""

from stoker.graph.graph import Graph
from stoker.graph.operations import KVCache
from stoker.models.families.config import EncoderConfig
from stoker.models.families.whisper import WhisperConfig
from stoker.portable_math import rsqrt
from stoker.runtimes.native.layers.builder import ModelBuilder
from stoker.runtimes.native.layers.encoder import LayerBuilder
from stoker.runtimes.native.layers.speech import SpeechParts

_TAPS = 3  # of both convolutions


class _Layers(LayerBuilder[EncoderConfig]):
    """Adds the parts that the encoder's and the decoder's layers have in common."""

    def project(self, x: int, module: str, names: str) -> list[int]:
        linear, width = self.params.linear, self.config.hidden_size
        matrices = [
            linear(f"{module}.{name}_proj", width, width, role="value" if name == "v" else "other") for name in names
        ]
        return self.graph.linear(x, matrices)

    def add_attention(self, x: int, q: int, module: str, cache: KVCache, first: int = 0, end: int = 0) -> int:
        attended = self.graph.attention(cache, q, rsqrt(cache.head_size), first, end_position=end)
        return self.add_output(x, attended, f"{module}.out_proj")

    def add_stored_attention(self, x: int, module: str, cache: KVCache, end: int) -> int:
        """Attends to the keys before `end`, which earlier steps have stored."""
        (q,) = self.project(self.norm(x, f"{module}_layer_norm"), module, "q")
        return self.add_attention(x, q, module, cache, end=end)

    def add_feed_forward(self, x: int, layer: str) -> int:
        return self.add_mlp(x, self.norm(x, f"{layer}.final_layer_norm"), f"{layer}.fc1", f"{layer}.fc2")


def build(model: ModelBuilder[WhisperConfig]) -> int:
    config, params, graph, width = model.config, model.params, model.graph, model.config.hidden_size
    layers = _Layers(config.decoder, params, graph)
    names = [f"model.decoder.layers.{index}" for index in range(config.num_hidden_layers)]
    caches = [model.kv_cache(index, config.kv_spec(index, model.context)) for index in range(len(names))]
    table = head = params.linear("model.decoder.embed_tokens", config.vocab_size, width, role="head")
    if "proj_out.weight" in params.tensors or not config.tie_word_embeddings:
        head = params.linear("proj_out", config.vocab_size, width, role="head")

    x = graph.pointwise(graph.embed(table), plus=layers.input_embeds(width))  # The inputs are the position embeddings.
    for layer, cache in zip(names, caches, strict=True):
        q, k, v = layers.project(layers.norm(x, f"{layer}.self_attn_layer_norm"), f"{layer}.self_attn", "qkv")
        graph.store_kv(cache, k, v)
        x = layers.add_attention(x, q, f"{layer}.self_attn", cache, first=config.audio_positions)
        x = layers.add_stored_attention(x, f"{layer}.encoder_attn", cache, config.max_source_positions)
        x = layers.add_feed_forward(x, layer)
    model.hidden = layers.norm(graph.gather_rows(x), "model.decoder.layer_norm")
    (logits,) = graph.linear(model.hidden, [head])

    graph.begin_section()
    encoded = layers.input_embeds(width)
    for layer, cache in zip(names, caches, strict=True):
        graph.store_kv(cache, *layers.project(encoded, f"{layer}.encoder_attn", "kv"))

    positions = params.array("model.decoder.embed_positions.weight", config.max_target_positions, width)
    encoder = _Layers(config.encoder, params, Graph())
    model.speech = SpeechParts(config, positions, encoder.graph, _build_encoder(config, encoder, model.kv_bits))
    model.takes_input_embeds = False
    return logits


def _build_encoder(config: WhisperConfig, layers: _Layers, kv_bits: int) -> list[int]:
    """Returns each section's output.

    A section ends by storing the next layer's keys and values. So it needs only those that the section before it has
    stored, and can run on any part of the rows. Two caches take turns.
    """
    params, graph, width, rows = layers.params, layers.graph, config.hidden_size, config.max_source_positions
    caches = [graph.kv_cache(layers.config.num_attention_heads, layers.config.head_size, kv_bits) for _ in range(2)]
    outputs = []

    def convolve(module: str, channels: int) -> int:
        matrix = params.convolution(f"model.encoder.{module}", width, (channels, _TAPS))
        return graph.linear(layers.input_embeds(channels * _TAPS), [matrix], "erf_gelu")[0]

    def end_section(x: int) -> None:
        graph.mark_output(x)
        outputs.append(x)

    end_section(convolve("conv1", config.num_mel_bins))
    graph.begin_section(reuse_buffers=True)
    positions = params.linear("model.encoder.embed_positions", rows, width, role="unquantized")
    x = graph.pointwise(convolve("conv2", width), plus=graph.embed(positions))  # A row's token id is its position.
    for index in range(config.encoder_layers):
        layer, cache = f"model.encoder.layers.{index}", caches[index % 2]
        normed = layers.norm(x, f"{layer}.self_attn_layer_norm")
        graph.store_kv(cache, *layers.project(normed, f"{layer}.self_attn", "kv"))
        end_section(x)
        graph.begin_section(reuse_buffers=True)
        x = layers.add_stored_attention(layers.input_embeds(width), f"{layer}.self_attn", cache, rows)
        x = layers.add_feed_forward(x, layer)
    end_section(layers.norm(x, "model.encoder.layer_norm"))
    return outputs
