"""Loads a checkpoint with mlx-lm."""

import itertools
import logging
from collections import defaultdict
from importlib.metadata import version
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from stoker.errors import ModelError
from stoker.hardware import available_memory, default_threads
from stoker.models.checkpoint import Checkpoint, read_json
from stoker.options import EngineOptions, format_size
from stoker.runtimes.buffered import Shape, StateLayout, fit_capabilities
from stoker.runtimes.fingerprint import fingerprint
from stoker.runtimes.mlx.runtime import Batch, Caches, MlxRuntime

log = logging.getLogger(__name__)

_MAX_CACHED_BYTES = 256 << 20  # MLX would cache all freed memory, and each new length frees tensors of a new size


def load_mlx(checkpoint: Checkpoint, options: EngineOptions) -> MlxRuntime:
    if "model_file" in read_json(checkpoint.config_file):
        raise ModelError(f"{checkpoint.config_file}: model_file names custom code, which Stoker never runs")
    try:
        model, _ = load_model(checkpoint.path, lazy=True)
        template = make_prompt_cache(model)
        layout = _find_layout(model, template, checkpoint.vocab_size)
        mx.eval(model.parameters())
    except Exception as error:  # each architecture checks its config and its weights in its own way
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise ModelError(f"{checkpoint.path} cannot be run with mlx-lm: {reason}") from None

    mx.set_cache_limit(_MAX_CACHED_BYTES)
    device, free_memory = _prepare_device()
    versions = version("mlx"), version("mlx-lm")
    kv_hash = fingerprint("mlx", versions, device, files=[checkpoint.config_file, *checkpoint.weight_files])
    fields = {"runtime": "mlx", "device": device, "fingerprint": kv_hash}
    capabilities = fit_capabilities(checkpoint, options, layout, free_memory, **fields)
    can_batch = _can_batch(model, template, layout)
    log.info(
        "MLX %s on %s: context %d, up to %s of KV, %s",
        *(versions[0], device, capabilities.context, format_size(capabilities.memory)),
        "batched decode" if can_batch else "one sequence at a time, as this architecture cannot batch",
    )
    return MlxRuntime(model, template, layout, capabilities, can_batch, options.threads or default_threads())


def _prepare_device() -> tuple[str, int]:
    """Returns the device's name and free bytes."""
    if mx.default_device() == mx.Device(mx.cpu):
        return "cpu", available_memory()
    info: dict[str, Any] = mx.device_info()
    if not mx.metal.is_available():
        return "cuda", info["free_memory"]
    limit = info["max_recommended_working_set_size"]
    mx.set_wired_limit(limit)  # otherwise macOS swaps the weights out
    return "metal", min(available_memory(), limit - mx.get_active_memory())


def _find_layout(model: Any, template: list[Any], vocab_size: int) -> StateLayout:
    """MLX is lazy, so a pass whose results are never read reveals their shapes at no cost."""

    def layout_after(count: int) -> StateLayout:
        tensors: Any = defaultdict(lambda: None)
        caches = Caches(template, Batch([tensors], [0]), itertools.repeat(None))
        width = model(mx.array([[0] * count]), cache=caches.layers).shape[-1]
        if width < vocab_size:
            raise ModelError(f"it gives {width} logits, but vocab_size is {vocab_size}")
        kv = [_shape(tensors[index]).with_tokens(1) for index in range(2 * len(caches.attention))]
        return StateLayout(kv, [_shape(tensor) for tensor in caches.recurrent()])

    layout = layout_after(1)
    if [shape.dims for shape in layout.recurrent] != [shape.dims for shape in layout_after(5).recurrent]:
        raise ModelError("its recurrent state changes in size, which the mlx runtime does not support")
    return layout


def _shape(tensor: mx.array | None) -> Shape:
    if tensor is None:  # a cache entry that the model does not use
        return Shape((1, 0, 1, 0), mx.float32, 4)
    return Shape(tuple(tensor.shape), tensor.dtype, tensor.itemsize)


def _can_batch(model: Any, template: list[Any], layout: StateLayout) -> bool:
    """Some architectures need one position for the whole batch."""
    tensors = [[mx.zeros(shape.with_tokens(8).dims, shape.dtype) for shape in layout.kv] for _ in range(3)]
    recurrent = (mx.zeros((3, *shape.dims[1:]), shape.dtype) for shape in layout.recurrent)
    try:
        caches = Caches(template, Batch(tensors, [1, 4, 6]), recurrent)
        return bool(model(mx.array([[0, 0]] * 3), cache=caches.layers).shape[:2] == (3, 2))
    except Exception:
        return False
