"""Estimates a model's memory from its headers, before anything is loaded."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import structs

from stoker._kernels import BLOCK_TOKENS, MAX_DRAFT_TOKENS, MAX_WINDOWED_SPAN
from stoker.errors import ModelError
from stoker.graph.graph import Graph
from stoker.models.checkpoint import Checkpoint
from stoker.models.families import DECODERS, find_encoder
from stoker.models.families.config import LINEAR, MAX_LAYERS, SLIDING, CacheSpec, ConvolutionSpec, KVSpec, RecurrentSpec
from stoker.models.families.vision.config import MultimodalConfig
from stoker.models.formats.gguf.translation import named_tensors
from stoker.models.formats.quantized.tensor import QuantizedTensor
from stoker.models.mtp_head import mtp_head_path, open_mtp_head
from stoker.models.runtime_choice import runtime_for_estimate
from stoker.models.speech import transcribes
from stoker.models.tensors import FLOAT_TYPES, QUANT_BLOCKS, TensorInfo
from stoker.models.vision import usable_vision
from stoker.options import EngineOptions

_PACKED_BITS = {"q8": 8.5, "q4": 5.5, "bf16": 16}  # q4 uses more than four bits for some matrices
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
_SPEECH_KV_BYTES = 160 << 20
DEFAULT_CONTEXT = 8192  # for a model of unknown length
POOL_SHARE = 0.75  # llama.cpp's part of `kv_memory`, for a model whose snapshots need the rest


class Footprint(NamedTuple):
    weights: int
    token_bytes: int  # KV for each token
    sequence_bytes: int  # windows and recurrent states, which do not grow with the context
    context: int  # the model's default
    preallocates_kv: bool = False
    vocab_size: int = 0  # 0 for an encoder, whose engine loads no tokenizer
    fixed_context: bool = False  # A speech model's is that of one window, whatever the options say.

    @property
    def default_kv(self) -> int:
        """The KV memory that the model takes unless `kv_memory` is set, or 0 if that depends on the free memory."""
        # Even the largest speech model gets room for two windows, so that they can share a batch.
        return max(2, _SPEECH_KV_BYTES // self.context_bytes) * self.context_bytes if self.fixed_context else 0

    @property
    def context_bytes(self) -> int:
        return self.kv_bytes(self.context + -self.context % BLOCK_TOKENS)

    def required_context(self, options: EngineOptions) -> int | None:
        """Returns the context that KV memory must hold, or None if the context may be lowered to fit."""
        return self.context if self.fixed_context else options.context

    def kv_bytes(self, tokens: int) -> int:
        return tokens * self.token_bytes + self.sequence_bytes


def default_kv_limit(weight_bytes: int) -> int:
    """Returns the most KV memory that a runtime preallocates unless `kv_memory` is set."""
    return max(1 << 30, weight_bytes // 2)


def max_context(checkpoint: Checkpoint) -> int:
    """Returns the length that the config states, or its family's default, which transformers omits; or else 0."""
    if stated := _number(checkpoint.config, *_CONTEXT_KEYS):
        return stated
    fields = structs.fields(DECODERS[checkpoint.model_type].config) if checkpoint.model_type in DECODERS else ()
    return next((int(field.default) for field in fields if field.name == "max_position_embeddings"), 0)


def native_kv_bits(checkpoint: Checkpoint, options: EngineOptions) -> int:
    """Defaults to 8 for quantized weights, whose own error is far larger than integer attention's."""
    if checkpoint.model_type in DECODERS and DECODERS[checkpoint.model_type].config.latent_attention:
        return 16
    if checkpoint.format == "gguf":
        quantized = any(tensor.type not in FLOAT_TYPES for tensor in checkpoint.tensors.values())
    else:
        quantized = options.weights != "bf16"
    return options.kv_bits or (8 if quantized else 16)


def max_span(vision: MultimodalConfig | None) -> int:
    """Returns the most tokens that a sequence with a state slot has in a step. A bidirectional tile is never split."""
    return max(MAX_WINDOWED_SPAN, vision.tile_tokens if vision and vision.bidirectional else 0)


def pool_layout(graph: Graph) -> tuple[int, int]:
    """Returns a native KV block's bytes, and how many blocks a state slot counts as."""
    block_bytes = graph.block_bytes or 1 << 16  # if every layer has a window, blocks only count tokens
    return block_bytes, -(-graph.slot_bytes // block_bytes)


def estimate(checkpoint: Checkpoint, options: EngineOptions) -> Footprint:
    """KV sizes are exact for a known family on the native runtime. A bad config is left for the loader to refuse."""
    runtime = runtime_for_estimate(checkpoint, options)
    weights = _weight_bytes(checkpoint, options, runtime)
    vision = usable_vision(checkpoint) if runtime == "native" else None
    weights += vision.checkpoint.stored_size if vision and checkpoint.projector else 0
    specs, context = _guess_layout(checkpoint, options)
    with suppress(ModelError, ValueError):
        if family := find_encoder(checkpoint.config):
            encoder = checkpoint.parse_config(family)
            return Footprint(weights, *_native_sizes([encoder.kv_spec], 16), encoder.max_context)
        if checkpoint.model_type in DECODERS:
            config = checkpoint.parse_config(DECODERS[checkpoint.model_type].config)
            context = config.max_position_embeddings
            native = runtime == "native" and not checkpoint.unsupported
            head = _separate_mtp_head(checkpoint, options) if native else None
            mtp = native and config.loads_mtp(options.speculate, head.tensors if head else named_tensors(checkpoint))
            if head:  # A GGUF file also holds copies of the model's tensors, which are not loaded.
                stored = sum(tensor.size for tensor in head.tensors.values() if tensor.type in QUANT_BLOCKS)
                weights += stored if head.format == "gguf" else _weight_bytes(head, options, runtime)
            layers = min(config.num_hidden_layers, MAX_LAYERS) + mtp
            specs = [config.cache_spec(index, options.context or context) for index in range(layers)]
            if native:
                sizes = _native_sizes(
                    specs,
                    native_kv_bits(checkpoint, options),
                    mtp * config.hidden_size,
                    vision.config if vision else None,
                )
                footprint = Footprint(weights, *sizes, context, vocab_size=checkpoint.vocab_size)
                return footprint._replace(fixed_context=transcribes(checkpoint))
    sizes = _approximate_sizes(specs, _kv_bits(checkpoint, options, runtime), runtime)
    return Footprint(weights, *sizes, context, preallocates_kv=runtime == "llamacpp", vocab_size=checkpoint.vocab_size)


def _separate_mtp_head(checkpoint: Checkpoint, options: EngineOptions) -> Checkpoint | None:
    with suppress(ModelError):
        if path := mtp_head_path(checkpoint, options.speculate):
            return open_mtp_head(path, checkpoint)
    return None


def _native_sizes(
    specs: list[CacheSpec], kv_bits: int, mtp_width: int = 0, vision: MultimodalConfig | None = None
) -> tuple[int, int]:
    """Returns the bytes per token and per sequence, by declaring the caches in a graph that is never run."""
    graph = Graph()
    graph.max_span = max_span(vision)
    for spec in specs:
        if isinstance(spec, RecurrentSpec):
            graph.row_log(spec.channels)  # the convolution's
            graph.delta_state(*spec)
        elif isinstance(spec, ConvolutionSpec):
            graph.row_log(spec.channels)
        elif spec.shared_from is None:
            graph.kv_cache(spec.heads, spec.head_size, kv_bits, spec.window, latent=spec.latent)
    if mtp_width:
        graph.row_log(mtp_width)
    block_bytes, slot_blocks = pool_layout(graph)
    return block_bytes // BLOCK_TOKENS, slot_blocks * block_bytes


def _approximate_sizes(specs: list[CacheSpec], kv_bits: int, runtime: str) -> tuple[int, int]:
    token_bytes = sequence_bytes = 0
    for spec in specs:
        if isinstance(spec, RecurrentSpec):
            state = spec.value_heads * spec.key_size * spec.value_size
            sequence_bytes += 4 * (state + MAX_DRAFT_TOKENS * spec.channels)
        elif isinstance(spec, ConvolutionSpec):
            sequence_bytes += 4 * MAX_DRAFT_TOKENS * spec.channels
        elif spec.shared_from is None:
            size = (1 if spec.latent else 2) * spec.heads * spec.head_size * kv_bits // 8
            if spec.window and runtime not in ("onnx", "mlx"):  # those two keep every token
                sequence_bytes += size * (spec.window + MAX_WINDOWED_SPAN + 2 * BLOCK_TOKENS)
            else:
                token_bytes += size
    return token_bytes, sequence_bytes * (3 if runtime == "llamacpp" else 1)  # with a scratch sequence and a snapshot


def _guess_layout(checkpoint: Checkpoint, options: EngineOptions) -> tuple[list[CacheSpec], int]:
    """Returns an unknown family's cache specs and context, from the common keys."""
    config = checkpoint.config | {"block_count": checkpoint.gguf_value("block_count")}
    context = max_context(checkpoint) or DEFAULT_CONTEXT
    layers = _number(config, "num_hidden_layers", "n_layer", "block_count")
    layers = max(0, min(layers, MAX_LAYERS) - _number(config, "num_kv_shared_layers"))
    heads = _number(config, "num_attention_heads", "n_head") or 1
    head_size = _number(config, "head_dim") or _number(config, "hidden_size", "n_embd") // heads
    full = KVSpec(_number(config, "num_key_value_heads") or heads, head_size)
    window = _number(config, "sliding_window")
    keys = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim")
    by_type: dict[str, CacheSpec] = {
        SLIDING: full._replace(window=window if window < (options.context or context) else 0),
        LINEAR: RecurrentSpec(*(_number(config, f"linear_{key}") for key in keys)),
    }
    if not isinstance(types := config.get("layer_types"), list):
        period = _number(config, "sliding_window_pattern") or 1
        types = [SLIDING if (index + 1) % period else None for index in range(layers)]
    # A layer of any other type counts as full attention, so that a long context is not underestimated.
    return [by_type.get(str(kind), full) for kind in (types + [None] * layers)[:layers]], context


def _kv_bits(checkpoint: Checkpoint, options: EngineOptions, runtime: str) -> int:
    """ONNX Runtime and MLX store KV in the type of their activations. An ONNX export for the CPU uses 32 bits."""
    if runtime == "onnx" or (runtime == "mlx" and not any("F16" in one.type for one in checkpoint.tensors.values())):
        return 32
    return 9 if options.kv_bits == 8 else 16  # including the scales


def _weight_bytes(checkpoint: Checkpoint, options: EngineOptions, runtime: str) -> int:
    if checkpoint.format not in ("safetensors", "mlx") or checkpoint.unsupported or runtime != "native":
        return checkpoint.stored_size
    weights = options.weights or "q8"
    return int(sum(math.prod(one.shape) * _packed_bits(one, weights) for one in checkpoint.tensors.values())) // 8


def _packed_bits(tensor: TensorInfo, weights: str) -> float:
    if isinstance(tensor, QuantizedTensor) and (layout := tensor.kept_layout(weights)):
        return 8 * QUANT_BLOCKS[layout].size / QUANT_BLOCKS[layout].values
    return _PACKED_BITS[weights] if len(tensor.shape) > 1 else 32


def _number(config: dict[str, Any], *keys: str) -> int:
    """Returns the first positive integer under `keys`, the largest of a per-layer list, or 0."""
    for key in keys:
        value = config.get(key)
        values = value if isinstance(value, list) else [value]
        if numbers := [one for one in values if isinstance(one, int) and one > 0]:
            return max(numbers)
    return 0
