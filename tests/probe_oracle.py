"""The model and inputs for which `scripts/write_expected_probes.py` records expected values."""

from pathlib import Path

import numpy as np

from tests.fim_models import write_fim_model

EXPECTED = Path(__file__).parent / "data" / "probes.npz"
TOKENS = np.random.RandomState(5).randint(3, 200, 40).tolist()
EMBEDS = np.random.RandomState(6).standard_normal((40, 64)).astype(np.float32) * 0.3
SCORED = [7, 150, 7, 42]


def write_model(folder):
    return write_fim_model(folder, "qwen")
