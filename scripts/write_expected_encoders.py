"""Rewrite the expected values for images and poolers. Needs torch and sentence-transformers.

Run from the project's root: python -m scripts.write_expected_encoders
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import (
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from tests.runtimes.native.families import encoder_oracle as oracle
from tests.runtimes.native.families import pooling, vision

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


def tiny_poolers(root: Path) -> Values:
    for variant, (family, settings) in pooling.VARIANTS.items():
        folder, vectors = pooling.write_pooler(variant, root / variant), []
        model = load(AutoModel if settings else AutoModelForSequenceClassification, folder)
        for tokens, second in pooling.inputs_of(variant):
            ids = torch.tensor([tokens])
            marks = {"token_type_ids": (torch.arange(len(tokens)) >= second)[None].long()}
            output = model(ids, **marks if second and family == "bert" else {})
            if not settings:
                vectors.append(output.logits[0])
                continue
            features = {"token_embeddings": output.last_hidden_state, "attention_mask": torch.ones_like(ids)}
            vector = Pooling.load(str(folder / "1_Pooling"))(features)["sentence_embedding"][0]
            vectors.append(vector / vector.norm() if settings.get("normalize", True) else vector)
        yield variant, torch.stack(vectors)


def real_poolers() -> Values:
    for name in oracle.EMBEDDERS:
        yield name, SentenceTransformer(name).encode(oracle.PASSAGES, convert_to_tensor=True).half()
    pairs = [(oracle.QUERY, passage) for passage in oracle.PASSAGES]
    yield oracle.RERANKER, CrossEncoder(oracle.RERANKER).predict(pairs, convert_to_tensor=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        root = Path(temporary)
        found = [*vision_encoders(root), *tiny_poolers(root), *real_poolers()]
    np.savez_compressed(oracle.EXPECTED, **{name.replace("/", "--"): values.numpy() for name, values in found})
