"""How much memory a model will take, estimated from its headers before anything is loaded."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.models.runtime_choice import runtime_for_estimate
from stoker.options import EngineOptions

if TYPE_CHECKING:
    from stoker.models.checkpoint import Checkpoint

Config = dict[str, Any]

_FLOATS = ("F32", "F16", "BF16")
_PACKED_BITS = {"q8": 8.5, "q4": 5.5, "bf16": 16}  # q4 spends more than four on some matrices
_WINDOW_SLACK = 320  # a window's ring also holds the tokens of a step
_LOGGED_TOKENS = 20  # so many lie beside a recurrent state, so that a draft can be taken back
_USUAL_CONTEXT = 4096  # for a model that states none
_MODEST_KV = 1 << 30
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
# Published configs leave these to the defaults of transformers.
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072}
_UNSTATED = {
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 6, "sliding_window": 4096},
    "gemma4_text": _GEMMA | {"sliding_window_pattern": 6, "sliding_window": 512, "global_head_dim": 512},
}


class Footprint(NamedTuple):
    weights: int
    token_bytes: int  # of KV
    sequence_bytes: int  # of the layers whose state does not grow with the context
    context: int  # the model's own
    preallocates_kv: bool = False  # its runtime takes all KV memory at the start, and not as it is used

    def kv_bytes(self, tokens: int) -> int:
        """For one sequence."""
        return tokens * self.token_bytes + self.sequence_bytes


def default_kv_limit(weight_bytes: int) -> int:
    """The most that is committed to KV unasked."""
    return max(_MODEST_KV, weight_bytes // 2)


def estimate(checkpoint: "Checkpoint", options: EngineOptions) -> Footprint:
    """The config has not been checked yet, so a value that makes no sense counts as absent."""
    config = _UNSTATED.get(str(checkpoint.config.get("model_type")), {}) | checkpoint.config
    runtime, context = (
        runtime_for_estimate(checkpoint, options),
        _number(config, "max_position_embeddings", "n_positions"),
    )
    kinds, bits = _layer_kinds(config, checkpoint.metadata), _kv_bits(checkpoint, options, runtime)
    full, sliding = (kinds.count(kind) * _layer_values(config, kind) * bits // 8 for kind in (_FULL, _SLIDING))
    window = _number(config, "sliding_window")
    if runtime in ("onnx", "mlx") or not 0 < window < (options.context or context):  # these keep every token
        full, sliding = full + sliding, 0
    sequence = sliding * (window + _WINDOW_SLACK) + kinds.count(_LINEAR) * _recurrent_bytes(config)
    return Footprint(
        weights=_weight_bytes(checkpoint, options, runtime),
        token_bytes=full,
        sequence_bytes=sequence * (3 if runtime == "llamacpp" else 1),  # with its scratch sequence, and a snapshot
        context=context or _USUAL_CONTEXT,
        preallocates_kv=runtime == "llamacpp",
    )


def _layer_kinds(config: Config, metadata: dict[str, Any]) -> list[Any]:
    """Of the layers that have a state of their own."""
    layers = _number(config, "num_hidden_layers", "n_layer")
    layers = layers or _number(metadata, f"{metadata.get('general.architecture')}.block_count")
    layers = min(layers, 1 << 12) - _number(config, "num_kv_shared_layers")
    if isinstance(listed := config.get("layer_types"), list):
        kinds = [kind if kind in (_SLIDING, _LINEAR) else _FULL for kind in listed]
    elif period := _number(config, "sliding_window_pattern"):
        kinds = [_SLIDING if (index + 1) % period else _FULL for index in range(layers)]
    else:
        kinds = [_SLIDING] * layers if config.get("model_type") in ("mistral", "phi3") else []
    return (kinds + [_FULL] * layers)[: max(0, layers)] + [_FULL] * bool(_number(config, "mtp_num_hidden_layers"))


def _layer_values(config: Config, kind: str) -> int:
    """In a token's keys and values."""
    heads = _number(config, "num_attention_heads", "n_head") or 1
    kv_heads = _number(config, "num_key_value_heads") or heads
    size = _number(config, "head_dim") or _number(config, "hidden_size", "n_embd") // heads
    if kind == _FULL:
        size = _number(config, "global_head_dim") or size
        if config.get("attention_k_eq_v"):
            kv_heads = _number(config, "num_global_key_value_heads") or kv_heads
    return 2 * kv_heads * size


def _recurrent_bytes(config: Config) -> int:
    names = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim")
    key_heads, key_size, value_heads, value_size = (_number(config, f"linear_{name}") for name in names)
    token = 2 * key_heads * key_size + value_heads * value_size
    return 4 * (value_heads * key_size * value_size + _LOGGED_TOKENS * token)


def _kv_bits(checkpoint: "Checkpoint", options: EngineOptions, runtime: str) -> int:
    """ONNX Runtime and MLX keep it in the type of their activations. An export for the CPU has 32 bits."""
    if runtime == "onnx" or (runtime == "mlx" and not any("F16" in one.type for one in checkpoint.tensors.values())):
        return 32
    return 9 if options.kv_bits == 8 else 16  # with the scales


def _weight_bytes(checkpoint: "Checkpoint", options: EngineOptions, runtime: str) -> int:
    tensors = checkpoint.tensors.values()
    packable = checkpoint.format == "safetensors" and all(tensor.type in _FLOATS for tensor in tensors)
    if not (packable and runtime == "native"):
        return checkpoint.stored_size
    bits = _PACKED_BITS[options.weights or "q8"]
    return int(sum(math.prod(tensor.shape) * (bits if len(tensor.shape) > 1 else 32) for tensor in tensors)) // 8


def _number(config: Config, *keys: str) -> int:
    """Under the first key that has one. Of a value for each layer, the largest."""
    for key in keys:
        values = value if isinstance(value := config.get(key), list) else [value]
        if numbers := [one for one in values if isinstance(one, int) and one > 0]:
            return max(numbers)
    return 0
