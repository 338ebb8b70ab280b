"""Qwen3-VL's text models, which add an image's deepstack embeddings after each of their first layers."""

from functools import partial
from typing import Any

from stoker.models.families.qwen_vl import Qwen3VLMoeTextConfig
from stoker.runtimes.native.architectures import llama
from stoker.runtimes.native.architectures.qwen import add_sparse_mlp
from stoker.runtimes.native.layers.builder import AddMlp, Attention, ModelBuilder
from stoker.runtimes.native.weights.parameters import ExpertLayout


def build(model: ModelBuilder[Any], add_mlp: AddMlp = ModelBuilder.add_mlp) -> int:
    def add_both(model: ModelBuilder[Any], x: int, layer: str) -> int:
        return model.add_deepstack(add_mlp(model, x, layer), int(layer.rpartition(".")[2]))

    return llama.build(model, project=Attention.project_and_normalize, add_mlp=add_both)


def build_moe(model: ModelBuilder[Qwen3VLMoeTextConfig]) -> int:
    # The published files store the experts transposed, and others may not. As in transformers, the shapes decide.
    stacks = (tensor for name, tensor in model.params.tensors.items() if name.endswith("experts.down_proj"))
    transposed = any(tensor.shape[1:2] != (model.config.hidden_size,) for tensor in stacks)
    return build(model, partial(add_sparse_mlp, layout=ExpertLayout(transposed=transposed)))
