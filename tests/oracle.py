"""The Llama variants and inputs for which `scripts/write_expected.py` records expected values."""

from pathlib import Path

import numpy as np

EXPECTED = Path(__file__).parent / "data" / "expected.npz"

TINY_TOKENS = np.random.RandomState(3).randint(0, 203, 300).tolist()
TINY_POSITIONS = [0, 1, 40, 255, 256, 299]
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
TINY_VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "wide_heads": {"head_dim": 48, "num_key_value_heads": 1},
    "ragged": {"hidden_size": 72, "intermediate_size": 100, "head_dim": 16, "num_key_value_heads": 4},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 128},
    "llama3": {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SCALED}},
    "yarn": {"rope_parameters": {"rope_type": "yarn", **_SCALED}, "max_position_embeddings": 256 + 64},
}

SMALL_TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, trimmed the wick and wrote the weather in his log. "
    "A steam engine turns heat into motion: water boils, the steam pushes a piston, and a crank turns the wheel.\n\n"
    "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n"
    "    return total / len(values)\n"
)
