"""Rewrite the expected values for images. Needs torch and transformers.

Run from the project's root: python -m scripts.write_expected_encoders
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForImageTextToText

from tests.runtimes.native.families import encoder_oracle as oracle
from tests.runtimes.native.families import vision

Values = Iterator[tuple[str, torch.Tensor]]


def load(kind: type, model: str | Path) -> torch.nn.Module:
    loaded, report = kind.from_pretrained(model, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(f"{model} lacks {report['missing_keys']}")
    return loaded


def vision_encoders(root: Path) -> Values:
    for family, write in vision.WRITERS.items():
        model = load(AutoModelForImageTextToText, write(root / f"vision_{family}"))
        tokens, tiles = oracle.image_prompt(family)
        ids, pixels = torch.tensor([tokens]), torch.from_numpy(tiles)
        marked = {"token_type_ids": (ids == oracle.TILES[family][2]).long()} if family == "gemma3" else {}
        pixels = pixels if marked else pixels[None]
        logits = model(ids, pixel_values=pixels, **marked).logits
        yield f"{family}.logits", logits[0, oracle.IMAGE_POSITIONS, : oracle.COLUMNS]
        yield f"{family}.rows", model.get_image_features(pixels).pooler_output[0][:, : oracle.COLUMNS]
    real = load(AutoModelForImageTextToText, oracle.REAL_VISION_MODEL)
    rows = real.get_image_features(torch.from_numpy(oracle.drawn_tile())[None, None]).pooler_output
    yield oracle.REAL_VISION_MODEL, rows[0][::4].half()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        root = Path(temporary)
        found = list(vision_encoders(root))
    np.savez_compressed(oracle.EXPECTED, **{name.replace("/", "--"): values.numpy() for name, values in found})
