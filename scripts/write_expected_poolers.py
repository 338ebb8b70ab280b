"""Rewrite the expected vectors and scores. Needs torch and sentence-transformers.

Run from the project's root: python -m scripts.write_expected_poolers
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.util import import_from_string
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from stoker.models.hub.locate import locate
from tests.conftest import SMALL_MODEL
from tests.runtimes.native.families import encoder_oracle as oracle
from tests.runtimes.native.families import pooling
from tests.runtimes.native.families.tiny_encoders import TRANSFORMERS_KEYS

Values = Iterator[tuple[str, torch.Tensor]]


def load(folder: Path) -> torch.nn.Module:
    classes = str(json.loads((folder / "config.json").read_text()).get("architectures"))
    kinds = {"ForSequenceClassification": AutoModelForSequenceClassification, "ForCausalLM": AutoModelForCausalLM}
    kind = next((kind for name, kind in kinds.items() if name in classes), AutoModel)
    loaded, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(f"{folder} lacks {report['missing_keys']}")
    return loaded


def apply_modules(folder: Path, output, mask: torch.Tensor) -> torch.Tensor:
    if not (folder / "modules.json").exists():
        return output.logits[0]
    features = {"token_embeddings": output.get("last_hidden_state"), "causal_logits": output.get("logits")}
    features["attention_mask"] = mask
    for module in json.loads((folder / "modules.json").read_text())[1:]:
        features = import_from_string(module["type"]).load(str(folder / module["path"]))(features)
    return features.get("scores", features.get("sentence_embedding"))[0]


def tiny_poolers(root: Path) -> Values:
    for variant, (family, _) in pooling.VARIANTS.items():
        folder, vectors = pooling.write_pooler(variant, root / variant, **TRANSFORMERS_KEYS.get(family, {})), []
        model = load(folder)
        for tokens, second in pooling.inputs_of(variant):
            ids = torch.tensor([tokens])
            marks = {"token_type_ids": (torch.arange(len(tokens)) >= second)[None].long()}
            output = model(ids, **marks if second and family == "bert" else {})
            vectors.append(apply_modules(folder, output, torch.ones_like(ids)))
        yield variant, torch.stack(vectors)


def text_poolers(root: Path) -> Values:
    for name in (*oracle.EMBEDDERS, *oracle.LARGE_EMBEDDERS):
        yield name, SentenceTransformer(name).encode(oracle.PASSAGES, convert_to_tensor=True, batch_size=1).half()
    pairs = [(oracle.QUERY, passage) for passage in oracle.PASSAGES]
    yield oracle.RERANKER, CrossEncoder(oracle.RERANKER).predict(pairs, convert_to_tensor=True)
    prompted = pooling.write_prompted_reranker(root / "prompted", locate(SMALL_MODEL).path)
    yield "prompted", CrossEncoder(str(prompted)).predict(pairs, convert_to_tensor=True, batch_size=1)
    multimodal = pooling.write_multimodal_embedder(root / "multimodal")
    yield "multimodal", SentenceTransformer(str(multimodal)).encode([oracle.QUERY], convert_to_tensor=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        found = [*tiny_poolers(Path(temporary)), *text_poolers(Path(temporary))]
    np.savez_compressed(oracle.POOLED, **{name.replace("/", "--"): values.numpy() for name, values in found})
