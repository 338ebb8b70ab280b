"""One record per model family, which the loader, the memory estimate and `doctor` all read."""

from typing import Any

from stoker.models.families import (
    bert,
    deepseek,
    gemma,
    gpt_oss,
    granite,
    lfm2,
    llama,
    qwen,
    qwen_vl,
    rotary_encoders,
    whisper,
)
from stoker.models.families.text_encoder import TextEncoderConfig

# Both are keyed by the `model_type` in config.json.
DECODERS = llama.FAMILIES | qwen.FAMILIES | gemma.FAMILIES | gpt_oss.FAMILIES | granite.FAMILIES | lfm2.FAMILIES
DECODERS |= deepseek.FAMILIES | qwen_vl.FAMILIES | whisper.FAMILIES
ENCODERS = bert.FAMILIES | rotary_encoders.FAMILIES
# The MTP heads with an architecture of their own. Such a graph adds a section to that of the model.
MTP_HEADS = gemma.MTP_HEADS
GGUF_NAMES = {name: one.gguf for kind in (DECODERS, ENCODERS, MTP_HEADS) for name, one in kind.items() if one.gguf}
# The multimodal model types whose vision encoder is supported.
VISION_CONFIGS = {name: cls for family in DECODERS.values() for name, cls in family.multimodal.items() if cls}


def find_encoder(config: dict[str, Any]) -> type[TextEncoderConfig] | None:
    variants = (encoder for encoder in ENCODERS.values() if encoder.is_variant(config))
    return ENCODERS.get(str(config.get("model_type"))) or next(variants, None)
