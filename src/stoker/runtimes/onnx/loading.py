"""From a checkpoint and options to a runtime on ONNX Runtime."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import onnxruntime

from stoker.errors import ModelError
from stoker.hardware import available_memory, default_threads
from stoker.models.checkpoint import Checkpoint
from stoker.options import EngineOptions, format_size
from stoker.runtimes.base import Span
from stoker.runtimes.buffer_sizing import fingerprint, fit
from stoker.runtimes.buffers import BLOCK_TOKENS
from stoker.runtimes.onnx.graph import Graph
from stoker.runtimes.onnx.providers import CPU, accelerators, named_providers, short_name
from stoker.runtimes.onnx.runtime import OnnxRuntime

log = logging.getLogger(__name__)

_ONLY_FATAL = 4  # the library's errors reach us as exceptions
_DEVICE_MEMORY = 4 << 30  # taken to be free on a GPU, about which the library tells nothing
_loaded = WeakSet[OnnxRuntime]()


def load_onnx(checkpoint: Checkpoint, options: EngineOptions) -> OnnxRuntime:
    onnxruntime.disable_telemetry_events()
    if options.providers:
        return _load(checkpoint, options, named_providers(options.providers))
    for provider in accelerators():
        try:
            return _load(checkpoint, options, [provider])
        except ModelError as error:
            log.warning("Passing over the provider %s: %s", short_name(provider), error)
    return _load(checkpoint, options, [CPU])


def _load(checkpoint: Checkpoint, options: EngineOptions, providers: list[str]) -> OnnxRuntime:
    file, threads, device = checkpoint.weight_files[0], options.threads or default_threads(), short_name(providers[0])
    try:
        session = _open_session(checkpoint, providers, threads, takes_turns=bool(options.draft_model or _loaded))
        graph = Graph(session, checkpoint.config)
    except Exception as error:  # the library's errors have no common base
        raise ModelError(f"{file}: {' '.join(str(error).split())}") from None

    in_place = _works_in_place(session, graph)
    kv_device = "cuda" if in_place and device == "cuda" else None
    capabilities = fit(checkpoint, options, graph.layout, _DEVICE_MEMORY if kv_device else available_memory())
    facts = (onnxruntime.__version__, providers, checkpoint.metadata)
    capabilities = replace(
        capabilities,
        max_draft_tokens=0 if graph.last_row_only else capabilities.max_draft_tokens,
        fingerprint="" if kv_device else fingerprint(checkpoint.weight_files, Path(__file__).parent, *facts),
        runtime="onnx",
        device=device,
    )
    runtime = OnnxRuntime(session, graph, capabilities, in_place=in_place, kv_device=kv_device)
    _try_out(runtime, file)
    _loaded.add(runtime)
    log.info(
        "ONNX Runtime %s: %s on %s, %d threads, context %d, up to %s of KV, %s",
        *(onnxruntime.__version__, file.name, device, threads, capabilities.context, format_size(capabilities.memory)),
        "bound in place" if in_place else "which this graph copies in each step",
    )
    return runtime


def _open_session(checkpoint: Checkpoint, providers: list[str], threads: int, *, takes_turns: bool) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = _ONLY_FATAL
    # Waking the threads for each step is slow, so they spin on, unless a second model needs their cores.
    entries = {"session.force_spinning_stop": str(int(takes_turns))} | checkpoint.metadata
    for key, value in entries.items():
        settings.add_session_config_entry(key, value)
    session = onnxruntime.InferenceSession(checkpoint.weight_files[0], settings, providers, enable_fallback=False)
    if absent := [short_name(name) for name in providers if name not in session.get_providers()]:
        raise ModelError(f"providers: {absent[0]!r} did not start; its device or its libraries are missing")
    return session


def _works_in_place(session: Any, graph: Graph) -> bool:
    """Given more room than its mask covers, such a graph writes into it. Any other appends to it, or fails."""
    shapes = [*(shape.of(BLOCK_TOKENS) for shape in graph.layout.growing), *graph.layout.recurrent]
    states = {n: np.zeros(s.dims, s.dtype) for n, s in zip([*graph.growing, *graph.recurrent], shapes, strict=True)}
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = _ONLY_FATAL
    try:
        presents = session.run(list(graph.growing.values()), graph.inputs([0], 1, 1) | states, quiet)
    except Exception:
        return False
    return bool(graph.growing) and all(present.shape[2] == BLOCK_TOKENS for present in presents)


def _try_out(runtime: OnnxRuntime, file: Path) -> None:
    """Some graphs take only a whole prompt or a single token. That must not come out in the middle of a request."""
    state = runtime.new_state()
    try:
        widths = {runtime.step([Span(state, tokens, 1)]).shape[1] for tokens in ([0, 0], [0, 0], [0])}
    except Exception as error:
        raise ModelError(f"{file} cannot be run in steps: {' '.join(str(error).split())}") from None
    runtime.free(state)
    if widths != {runtime.capabilities.vocab_size}:
        raise ModelError(f"{file} gives {min(widths)} logits, but vocab_size is {runtime.capabilities.vocab_size}")
