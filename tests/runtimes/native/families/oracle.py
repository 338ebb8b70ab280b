"""The family variants and inputs for which `scripts/write_expected.py` records expected values."""

import functools
from pathlib import Path

import numpy as np

from tests.runtimes.native.families.tiny import FAMILIES, VOCAB, WINDOW, write_family
from tests.runtimes.native.families.tiny_models import MODELS

EXPECTED = Path(__file__).parents[3] / "data" / "families"

TOKENS = np.random.RandomState(5).randint(3, VOCAB, 450).tolist()  # enough for a window's ring to wrap
POSITIONS = [0, 1, WINDOW - 1, WINDOW, 255, 256, 390, 449]
COLUMNS = 48  # logit columns kept
MTP_FAMILIES, MTP_PROMPT_LENGTH = ["qwen3_5", "qwen3_5_moe"], 40  # hidden states are recorded for this prompt

VARIANTS = {name: (name, {}) for name in FAMILIES} | {
    "qwen2_window": ("qwen2", {"use_sliding_window": True}),
    "smollm3_window": ("smollm3", {"use_sliding_window": True, "sliding_window": WINDOW, "no_rope_layers": None}),
    "phi3_short": ("phi3", {"original_max_position_embeddings": 512, "sliding_window": WINDOW}),
    "qwen3_moe_mixed": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0], "use_sliding_window": True}),
    "gemma3_capped": ("gemma3", {"query_pre_attn_scalar": 20, "final_logit_softcapping": 4.0}),
    "gemma4_defaults": ("gemma4", {"rope_parameters": None, "final_logit_softcapping": None, "global_head_dim": 512}),
    "qwen3_5_yarn": (
        "qwen3_5",
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}},
    ),
}
VARIANTS |= {variant: (name, changes) for name, model in MODELS.items() for variant, changes in model.variants.items()}


@functools.cache
def recorded(variant):
    """Returns `logits`, the `config` as transformers saves it today, and for some variants `hidden` and `inserts`."""
    return dict(np.load(EXPECTED / f"{variant}.npz"))


def write_variant(name, folder, *, edit=None, **changes):
    family, own = VARIANTS[name]
    return write_family(family, folder, edit=edit, **own | changes)
