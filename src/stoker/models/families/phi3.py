"""Phi-3, Phi-3.5 and Phi-4."""

from msgspec import structs

from stoker.models.families.config import (
    FULL,
    SLIDING,
    DecoderConfig,
    LayerType,
    Size,
)
from stoker.models.families.gguf import GgufMetadata
from stoker.models.families.record import Family, GgufNames
from stoker.models.families.rope import Length, Positive, Rope


class Phi3Config(DecoderConfig, kw_only=True):
    supports_partial_rope = True

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Length | None = None
    rms_norm_eps: Positive = 1e-5

    def default_layer_type(self, index: int) -> LayerType:
        return SLIDING if self.sliding_window else FULL

    def rope(self, kind: LayerType) -> Rope:
        rope = super().rope(kind)
        original = self.original_max_position_embeddings or rope.original_max_position_embeddings or 4096
        rope_type = "longrope" if rope.kind == "yarn" else rope.kind  # the first configs called longrope "yarn"
        return structs.replace(rope, rope_type=rope_type, original_max_position_embeddings=original)


def _read_keys(file: GgufMetadata) -> None:
    file.config["sliding_window"] = file.take("attention.sliding_window", int, 0) or None
    original = file.scaling.get("original_max_position_embeddings")
    file.config["original_max_position_embeddings"] = original
    names = {f"{length}_factor": f"rope_factors_{length}.weight" for length in ("long", "short")}
    if file.tensors.keys() >= set(names.values()):
        file.rope |= {key: file.tensors.pop(name).floats().tolist() for key, name in names.items()}
        file.rope |= {"rope_type": "longrope", "original_max_position_embeddings": original}
        file.rope["attention_factor"] = file.take("rope.scaling.attn_factor", float, 1.0)


_TENSORS = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
FAMILIES = {"phi3": Family(Phi3Config, "phi3:build", GgufNames("phi3", _read_keys, _TENSORS))}
