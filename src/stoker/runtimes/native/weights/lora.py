"""Matches a LoRA adapter's modules with a graph's matrices, and packs its factors as `csrc/cpu/operations.h` says."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from stoker._kernels import RANK_GROUP, STRIP_ROWS
from stoker.errors import ModelError
from stoker.graph.graph import Graph
from stoker.graph.operations import AddLinear, Floats, GatedLinear, Linear, LowRank, Matrix
from stoker.hardware import available_memory
from stoker.models.formats.lora import MERGE_ADVICE, Lora, read_factor
from stoker.models.tensors import FLOAT_TYPES, TensorInfo
from stoker.options import format_size
from stoker.runtimes.native.weights.packing import split_rotary_pairs
from stoker.runtimes.native.weights.parameters import Parameters
from stoker.system import anonymous_memory

_CACHE_LINE = 64
_COMPARED_ROWS = 1024  # at a time


def pack_lora(lora: Lora, graph: Graph, params: Parameters) -> dict[int, LowRank]:
    """Returns the terms by target. They lie in one allocation, in the order in which a step reads them."""
    matmuls = list(_matmuls(graph))
    names = {matrix.target: params.lora_targets[matrix.target].module for one in matmuls for matrix in one}
    _check_copies(lora, params)
    _check_modules(lora, params, set(names.values()))
    matmuls = [[matrix for matrix in matrices if names[matrix.target] in lora.modules] for matrices in matmuls]
    places = {}
    size = 0
    for factor, matrix in ((factor, matrix) for matrices in matmuls for factor in "ab" for matrix in matrices):
        rank = _round_up(lora.modules[names[matrix.target]].a.shape[0], RANK_GROUP)
        values = rank * (matrix.columns if factor == "a" else _round_up(matrix.rows, STRIP_ROWS))
        places[matrix.target, factor] = slice(size, size := size + values * (2 if matrix.format in FLOAT_TYPES else 1))
        size = _round_up(size, _CACHE_LINE)
    if size > (free := available_memory()):
        raise ModelError(f"{lora.path} needs {format_size(size)} of memory, but only {format_size(free)} is free")
    memory = np.frombuffer(anonymous_memory(max(size, 1)), np.uint8)
    terms = {}
    for matrix in (matrix for matrices in matmuls for matrix in matrices):
        term = low_rank(*_factors(lora, params, matrix), lora.modules[names[matrix.target]].scale, matrix.format)
        a, b = (memory[places[matrix.target, factor]] for factor in "ab")
        a[:], b[:] = term.a, term.b
        terms[matrix.target] = LowRank(a, b, term.scales)
    return terms


def low_rank(a: Floats, b: Floats, scale: float, format: str) -> LowRank:
    """Packs `scale * b @ a` for a matrix of this format. Beside a quantized one, the error of 8 bits is negligible."""
    quantized = format not in FLOAT_TYPES
    a_levels, a_scales = _levels(a, a.shape[1], quantized)
    b_levels, b_scales = _levels(b.T, _round_up(len(b), STRIP_ROWS), quantized)
    rank, word = len(a_levels), 4 if quantized else 1
    a_packed = a_levels.reshape(rank // RANK_GROUP, RANK_GROUP, -1, word).transpose(0, 2, 1, 3)
    b_packed = b_levels.reshape(rank // word, word, -1, STRIP_ROWS).transpose(2, 0, 3, 1)
    scales = a_scales * b_scales * np.float32(scale)
    return LowRank(a_packed.ravel().view(np.uint8), b_packed.ravel().view(np.uint8), scales)


def _levels(rows: Floats, width: int, quantized: bool) -> tuple[NDArray[np.uint8 | np.float16], Floats]:
    """Takes a row for each rank. Returns them padded, and their scales."""
    padded = np.zeros((_round_up(len(rows), RANK_GROUP), width), np.float32)
    padded[: len(rows), : rows.shape[1]] = rows
    scales = np.maximum(np.abs(padded).max(axis=1), np.float32(1e-10)) / np.float32(127 if quantized else 1 << 15)
    levels = padded / scales[:, None]
    return (np.rint(levels) + 128).astype(np.uint8) if quantized else levels.astype("<f2"), scales


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit


def _matmuls(graph: Graph) -> Iterator[list[Matrix]]:
    """Yields each matmul's matrices that have a target. An MTP head only drafts, so it needs no adapter."""
    for operation in graph.sections[0]:
        if isinstance(operation, Linear | GatedLinear | AddLinear):
            yield [matrix for matrix in operation.weight_matrices if matrix.target >= 0]


def _check_copies(lora: Lora, params: Parameters) -> None:
    for name, copy in lora.copies.items():
        own = params.tensors.get(f"{name}.weight") or params.tensors.get("model.embed_tokens.weight")  # if tied
        where = f"{lora.path} holds all of {name}'s weights"
        if own and own.shape == copy.shape and own.type not in FLOAT_TYPES:
            advice = "if training left them alone, save the adapter with save_embedding_layers=False"
            raise ModelError(f"{where}, which cannot be compared with this model's quantized ones; {advice}")
        if not (own and _same_weights(own, copy)):
            raise ModelError(f"{where}, and they differ from this model's, as after adding tokens; {MERGE_ADVICE}")


def _same_weights(own: TensorInfo, copy: TensorInfo) -> bool:
    """The tolerance allows for training in another float type."""
    rows = own.shape[0]
    parts = ((start, min(_COMPARED_ROWS, rows - start)) for start in range(0, rows, _COMPARED_ROWS))
    return own.shape == copy.shape and all(
        np.allclose(copy.part(*part).floats(), own.part(*part).floats(), rtol=1 / 256, atol=6e-8) for part in parts
    )


def _check_modules(lora: Lora, params: Parameters, adaptable: set[str]) -> None:
    if lora.architecture and params.gguf_architecture not in ("", lora.architecture):
        raise ModelError(f"{lora.path} is for the architecture {lora.architecture}, not {params.gguf_architecture}")
    shapes = {target.module: target.shape for target in params.lora_targets}
    for name, (a, b, _) in lora.modules.items():
        if name not in adaptable:
            # Training on text alone leaves the factors of a vision encoder at zero, and those change nothing.
            if read_factor(b).any():
                others = "experts, embeddings, a vision encoder, kv_b_proj or a layer that only one format fuses"
                problem = f"adapts {name}, which is not among this model's linear layers"
                raise ModelError(f"{lora.path} {problem}; it is for another model, or for {others}")
        elif (shape := (b.shape[0], a.shape[1])) != shapes[name]:
            raise ModelError(f"{lora.path} is for another model: its {name} has the shape {shape}, not {shapes[name]}")


def _factors(lora: Lora, params: Parameters, matrix: Matrix) -> tuple[Floats, Floats]:
    """Returns them with their rows and columns in the order of the packed matrix."""
    name, _, runs = params.lora_targets[matrix.target]
    a, b = read_factor(lora.modules[name].a), read_factor(lora.modules[name].b)
    if lora.interleaved_rope and name in params.rope_head_sizes:
        b = split_rotary_pairs(b, params.rope_head_sizes[name])
    if name in params.gguf_orders and bool(lora.architecture) != params.is_gguf:
        rows, columns = params.gguf_orders[name]
        if lora.architecture:
            rows, columns = np.argsort(rows), np.argsort(columns)
        a, b = a[:, columns], b[rows]
    return a, np.concatenate([b[run.start : run.stop : run.step] for run in runs])
