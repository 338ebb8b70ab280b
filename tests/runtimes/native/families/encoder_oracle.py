"""The inputs for which `scripts/write_expected_encoders.py` and `write_expected_poolers.py` record expected values."""

from pathlib import Path

import numpy as np

from tests.runtimes.native.families.oracle import TOKENS
from tests.runtimes.native.families.vision import GEMMA3_SPECIALS, SMOLVLM_SPECIALS, seeded_tiles

EXPECTED = Path(__file__).parents[3] / "data" / "encoders.npz"
COLUMNS = 32  # columns kept of logits, hidden states and image embeddings

EMBEDS_TOKENS, EMBEDS_AT, EMBEDS_POSITIONS = TOKENS[:60], 20, [19, 20, 34, 35, 59]


def seeded_embeds(width):
    return np.random.RandomState(2).standard_normal((15, width)).astype(np.float32)


# A tile's side in pixels, its token count and its token id. The second tile crosses an attention segment's end.
TILES = {
    "smolvlm": (64, 16, 256 + SMOLVLM_SPECIALS.index("<image>")),
    "gemma3": (56, 49, 256 + GEMMA3_SPECIALS.index("<image_soft_token>")),
}
TILES_AT, IMAGE_POSITIONS = [5, 245], [4, 5, 12, 20, 53, 60, 245, 255, 256, 293, 299]


def image_prompt(family):
    side, count, mark = TILES[family]
    tokens = TOKENS[:300]
    for at in TILES_AT:
        tokens[at : at + count] = [mark] * count
    return tokens, seeded_tiles(2, side)


REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def drawn_tile():
    """A red disc and a blue bar on a grey gradient."""
    y, x = np.mgrid[-1:1:512j, -1:1:512j]
    tile = np.stack([0.5 + 0.3 * x + 0.1 * y] * 3)
    tile[:, (x + 0.3) ** 2 + y**2 < 0.16] = [[0.9], [-0.8], [-0.8]]
    tile[:, (abs(x - 0.6) < 0.1) & (abs(y) < 0.7)] = [[-0.8], [-0.6], [0.9]]
    return tile.astype(np.float32)


POOLED = EXPECTED.with_name("poolers.npz")
LARGE_EMBEDDERS = ["nomic-ai/modernbert-embed-base", "sentence-transformers/all-mpnet-base-v2"]
EMBEDDERS = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How does a steam engine work?"
PASSAGES = [
    "Boiling water makes steam, which pushes a piston, and a crank turns that into rotation.",
    "ok",
    "The first steam engines pumped water out of mines in England.",
    "def mean(values):\n    return sum(values) / len(values)",
    "A diesel engine ignites its fuel by compressing air.",
    "Über den Wolken: 東京 to Zürich in 14 hours, for $1,250.",
    "Steam the dumplings for ten minutes, and serve them hot. " * 18,
]
