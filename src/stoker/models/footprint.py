"""How much memory a model will take, estimated from its headers before anything is loaded."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.models.installed import stored_size
from stoker.options import EngineOptions

if TYPE_CHECKING:
    from stoker.models.checkpoint import Checkpoint

_FLOATS = ("F32", "F16", "BF16")
_PACKED_BITS = {"q8": 8.5, "q4": 5.5, "bf16": 16}  # q4 spends more than four on some matrices
_WINDOW_SLACK = 512  # a window's ring also holds the tokens of a step
_USUAL_CONTEXT = 4096  # for a model that states none


class Footprint(NamedTuple):
    weights: int
    token_bytes: int  # of KV
    sequence_bytes: int  # of the layers whose state does not grow with the context
    context: int  # the model's own

    def kv_bytes(self, tokens: int) -> int:
        """For one sequence."""
        return tokens * self.token_bytes + self.sequence_bytes


def estimate(checkpoint: "Checkpoint", options: EngineOptions) -> Footprint:
    """The config has not been checked yet, so a value that makes no sense counts as absent."""
    config = checkpoint.config
    heads = _number(config, "num_attention_heads", "n_head") or 1
    head_size = _number(config, "head_dim") or _number(config, "hidden_size", "n_embd") // heads
    layer_bytes = 2 * (_number(config, "num_key_value_heads") or heads) * head_size * options.kv_bits // 8
    layers = _number(config, "num_hidden_layers", "n_layer")
    layers = layers or _number(checkpoint.metadata, f"{checkpoint.metadata.get('general.architecture')}.block_count")
    layers = max(0, layers - _number(config, "num_kv_shared_layers"))

    kinds = listed[:layers] if isinstance(listed := config.get("layer_types"), list) else []
    sliding, recurrent = kinds.count("sliding_attention"), kinds.count("linear_attention")
    if not kinds and (period := _number(config, "sliding_window_pattern")):
        sliding = layers - layers // period
    window_bytes = (_number(config, "sliding_window") + _WINDOW_SLACK) * layer_bytes
    state_shape = (_number(config, f"linear_{key}") for key in ("num_value_heads", "key_head_dim", "value_head_dim"))
    return Footprint(
        weights=_weight_bytes(checkpoint, options),
        token_bytes=(layers - sliding - recurrent) * layer_bytes,
        sequence_bytes=sliding * window_bytes + recurrent * 4 * math.prod(state_shape),
        context=_number(config, "max_position_embeddings", "n_positions") or _USUAL_CONTEXT,
    )


def _weight_bytes(checkpoint: "Checkpoint", options: EngineOptions) -> int:
    tensors = checkpoint.tensors.values()
    packable = checkpoint.format == "safetensors" and all(tensor.type in _FLOATS for tensor in tensors)
    if not (packable and options.runtime in ("auto", "native")):
        return stored_size(checkpoint.path)
    bits = _PACKED_BITS[options.weights or "q8"]
    return int(sum(math.prod(tensor.shape) * (bits if len(tensor.shape) > 1 else 32) for tensor in tensors)) // 8


def _number(config: dict[str, Any], *keys: str) -> int:
    """Under the first key that has one. Of a value for each layer, the largest."""
    for key in keys:
        values = value if isinstance(value := config.get(key), list) else [value]
        if numbers := [one for one in values if isinstance(one, int) and one > 0]:
            return max(numbers)
    return 0
