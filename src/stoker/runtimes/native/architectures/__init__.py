"""One module per family, with its `Config`. A decoder's has a `describe` that lays out the layers up to the logits."""

from collections.abc import Callable
from typing import Any

from stoker.models.families.config import DecoderConfig
from stoker.runtimes.native.architectures import (
    bert,
    distilbert,
    gemma3,
    gemma4,
    llama,
    mistral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    roberta,
    siglip,
    smollm3,
)
from stoker.runtimes.native.layers.builder import Blocks

ARCHITECTURES: dict[str, tuple[type[DecoderConfig], Callable[[Blocks[Any]], int]]] = {
    "llama": (llama.Config, llama.describe),
    "mistral": (mistral.Config, llama.describe),
    "qwen2": (qwen2.Config, llama.describe),
    "qwen3": (qwen3.Config, qwen3.describe),
    "qwen3_moe": (qwen3_moe.Config, qwen3_moe.describe),
    "smollm3": (smollm3.Config, smollm3.describe),
    "phi3": (phi3.Config, phi3.describe),
    "gemma3_text": (gemma3.Config, gemma3.describe),
    "gemma4_text": (gemma4.Config, gemma4.describe),
    "qwen3_5_text": (qwen3_5.Config, qwen3_5.describe),
    "qwen3_5_moe_text": (qwen3_5_moe.Config, qwen3_5_moe.describe),
}
ENCODERS: dict[str, type[bert.Config]] = {
    "bert": bert.Config,
    "distilbert": distilbert.Config,
    "roberta": roberta.Config,
    "xlm-roberta": roberta.Config,
}
TOWERS: dict[str, type[siglip.Config]] = {
    "gemma3": siglip.Gemma3Config,
    "idefics3": siglip.Idefics3Config,
    "smolvlm": siglip.Idefics3Config,
}
