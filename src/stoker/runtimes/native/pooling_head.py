"""The layers after pooling: Dense modules, or a reranker's classifier. They have a small graph of their own."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ModelError
from stoker.graph.graph import Graph
from stoker.models.checkpoint import Checkpoint
from stoker.models.families.text_encoder import Dense, LayerNorm, LogitScore
from stoker.models.formats.gguf.translation import named_tensors
from stoker.models.formats.safetensors import read_header
from stoker.models.pooling import Pooling, pooled_width
from stoker.models.tensors import TensorInfo
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.layers.encoder import ACTIVATIONS, Encoder, layer_norm_weights
from stoker.runtimes.native.weights.parameters import Parameters
from stoker.runtimes.native.weights.plan import WeightPlan


class Head:
    def __init__(self, checkpoint: Checkpoint, pooling: Pooling, cpu: CpuBackend) -> None:
        """`checkpoint` is the second part of `split_head`."""
        self._plan = WeightPlan(checkpoint, cpu, partial(build_head, checkpoint, pooling), None)
        self._encoder = Encoder(cpu, self._plan.graph, self._plan.compile())

    def run(self, pooled: NDArray[np.float32]) -> NDArray[np.float32]:
        """The result is valid until the next run."""
        rows = self._encoder.run(self._plan.model, [0] * len(pooled), [pooled])
        self._plan.check_pack()
        return rows


def split_head(checkpoint: Checkpoint, pooling: Pooling) -> tuple[Checkpoint, Checkpoint]:
    """Returns a checkpoint with the tensors before pooling, and one with those after it."""
    named = named_tensors(checkpoint)
    head: dict[str, TensorInfo] = {}
    for layer in pooling.head:
        prefix = f"{layer.module}."
        if not isinstance(layer, LogitScore) and layer.file:
            head |= {f"{prefix.partition('.')[0]}.{tensor.name}": tensor for tensor in _read_module(layer.file)}
        else:
            head |= {name: tensor for name, tensor in named.items() if name.startswith(prefix)}
    body = {name: tensor for name, tensor in checkpoint.tensors.items() if tensor not in head.values()}
    is_tied = checkpoint.config.get("tie_word_embeddings") is not False and "model.embed_tokens.weight" in named
    if is_tied and not head and any(layer.module == "lm_head" for layer in pooling.head):
        head["lm_head.weight"] = named["model.embed_tokens.weight"]
    files = tuple(dict.fromkeys([*checkpoint.weight_files, *(tensor.file for tensor in head.values())]))
    return replace(checkpoint, tensors=body), replace(checkpoint, tensors=head, weight_files=files)


def build_head(checkpoint: Checkpoint, pooling: Pooling, params: Parameters, graph: Graph) -> int:
    x = graph.input_embeds(graph.zeros(pooled_width(checkpoint, pooling.modes)))
    for layer in pooling.head:
        width = graph.buffers[x].width
        if isinstance(layer, Dense):
            if layer.has_bias:
                params.array(f"{layer.module}.bias", layer.rows)
            matrix = params.linear(layer.module, layer.rows, width, role="unquantized")
            (x,) = graph.linear(x, [matrix], ACTIVATIONS[layer.activation])
        elif isinstance(layer, LayerNorm):
            weights = layer_norm_weights(params, layer.module, width, has_bias=layer.has_bias)
            x = graph.layer_norm(x, *weights, layer.epsilon)
        else:
            select = partial(params.select, layer.module, (layer.rows, width), role="unquantized")
            x, *false = graph.linear(x, [select([row]) for row in _rows(checkpoint, layer)])
            x = graph.pointwise(false[0], -1, plus=x) if false else x
    graph.mark_output(x)
    return x


def _rows(checkpoint: Checkpoint, score: LogitScore) -> list[int]:
    rows = [row for row in (score.true, score.false) if row is not None]
    if max(rows) >= score.rows:
        raise ModelError(f"{checkpoint.path}: the reranker's tokens {rows} are not all in its vocabulary")
    return rows


def _read_module(file: Path) -> list[TensorInfo]:
    try:
        return read_header(file)
    except FileNotFoundError:
        raise ModelError(f"{file} is missing") from None
    except OSError as error:
        raise ModelError(f"{file} cannot be read: {error.strerror}") from None
