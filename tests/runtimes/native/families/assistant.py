"""Gemma 4's assistant, an MTP head that is a checkpoint of its own, in the layouts that it is published in."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.runtimes.native.families.gguf_conversion import convert_common
from tests.runtimes.native.families.tiny import FULL, SLIDING, VOCAB, Tensors, text_config

EXPECTED = Path(__file__).parents[3] / "data" / "assistant.npz"
MODELS = ["gemma4", "gemma4_unified"]
KNOWN = [7, 300]  # the lengths from which it drafts: within the window, and after the window's ring has wrapped
DEPTH = 3
_OWN = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "final_logit_softcapping": None,
}


def _config_and_tensors(model, edit=None, **changes):
    config, wide = text_config(model, **_OWN | changes), text_config(model)["hidden_size"]
    tensors = Tensors(config | {"model_type": "gemma4_text"})
    tensors.linear("pre_projection", config["hidden_size"], 2 * wide)
    tensors.linear("post_projection", wide, config["hidden_size"])
    if edit:
        edit(tensors)
    return config, dict(tensors), wide


def write_assistant(model, folder, *, centroids=False, **changes):
    config, tensors, wide = _config_and_tensors(model, **changes)
    whole = {
        "model_type": f"{model}_assistant",
        "text_config": config,
        "backbone_hidden_size": wide,
        "use_ordered_embeddings": centroids,
        "tie_word_embeddings": True,
    }
    if centroids:
        whole |= {"num_centroids": 8, "centroid_intermediate_top_k": 8}
        tensors["masked_embedding.centroids.weight"] = np.eye(8, config["hidden_size"], dtype=np.float32)
        tensors["masked_embedding.token_ordering"] = np.random.RandomState(0).permutation(VOCAB).astype(np.int64)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(whole))
    save_file(tensors, folder / "model.safetensors")
    return folder


def convert_assistant(model, **changes):
    """Returns the GGUF metadata, without a vocabulary, and the tensors."""
    config, tensors, wide = _config_and_tensors(model, **changes)
    projections = {f"nextn.{name}": tensors.pop(name) for name in ("pre_projection.weight", "post_projection.weight")}
    metadata, converted = convert_common(config, tensors, "gemma4")
    metadata |= {"gemma4.embedding_length_out": wide, "gemma4.nextn_predict_layers": config["num_hidden_layers"]}
    renamed = {key.replace("gemma4", "gemma4-assistant"): value for key, value in metadata.items()}
    return renamed | {"general.architecture": "gemma4-assistant"}, converted | projections
