"""Loads a GGUF checkpoint into llama.cpp."""

import logging
from pathlib import Path

from msgspec.structs import replace

from stoker.block_files import BLOCK_TOKENS
from stoker.errors import ModelError
from stoker.hardware import available_memory, default_threads
from stoker.models.checkpoint import Checkpoint
from stoker.models.extras import llamacpp_obstacle
from stoker.models.formats.gguf.llamacpp import accelerators, api
from stoker.options import EngineOptions, format_size
from stoker.runtimes.base import Capabilities
from stoker.runtimes.fingerprint import fingerprint
from stoker.runtimes.llamacpp.context import Context, LlamaModel, SeqSpan
from stoker.runtimes.llamacpp.runtime import LlamaCppRuntime
from stoker.runtimes.llamacpp.sizing import ByteCosts, gpu_layers, size_pool
from stoker.runtimes.sizing import check_context

log = logging.getLogger(__name__)

_ROLLBACK = 3  # each token costs every sequence another recurrent state, so only explicit speculation enables it
_MIN_BLOCK_BYTES = 1 << 12  # without full-attention layers, blocks only count tokens


def load_llamacpp(checkpoint: Checkpoint, options: EngineOptions) -> LlamaCppRuntime:
    files = checkpoint.weight_files
    if obstacle := llamacpp_obstacle(checkpoint):
        raise ModelError(f"{checkpoint.path}: llama.cpp cannot load it: {obstacle}")
    weight_bytes = checkpoint.stored_size
    layers, share = _place_layers(options, checkpoint.gguf_value("block_count"), weight_bytes)
    free = max(0, available_memory() - int((1 - share) * weight_bytes))
    model = LlamaModel(files[0], layers)
    check_context(checkpoint, options.context or 0, model.trained_context)

    threads = options.threads or default_threads()
    gpus = accelerators() if layers else []
    kv_type = api.GGML_TYPE_Q8_0 if options.kv_bits == 8 else api.GGML_TYPE_F16
    speculates = options.speculate == "lookup" or options.draft_model is not None
    settings = {"n_threads": threads, "n_threads_batch": threads, "type_k": kv_type, "type_v": kv_type}
    settings |= {"offload_kqv": bool(gpus), "op_offload": bool(gpus), "n_rs_seq": _ROLLBACK * speculates}
    costs = _measure_costs(Context(model, n_ctx=256, n_seq_max=1, **settings))
    if gpus:  # a quarter is left for work buffers
        free = int(0.75 * sum(gpu.free for gpu in gpus) / share)
        if (options.kv_memory or 0) > free > 0:  # the server sized it for main memory
            log.warning("kv_memory is lowered to the %s that the GPUs have room for", format_size(free))
            options = replace(options, kv_memory=free)
    if (options.kv_memory or 0) > free:
        raise ModelError(f"kv_memory {format_size(options.kv_memory or 0)} is more than the {format_size(free)} free")
    blocks, seqs, tokens, memory = size_pool(costs, options, model.trained_context, weight_bytes, free)
    cells = blocks * BLOCK_TOKENS
    context = Context(model, n_ctx=cells, n_seq_max=seqs, **settings)
    max_draft_tokens = context.rollback if model.recurrent or (costs.snapshot and not model.window) else 32
    if speculates and not max_draft_tokens:
        architecture = checkpoint.metadata["general.architecture"]
        raise ModelError(f"speculate: llama.cpp cannot roll back the recurrent layers of {architecture}")

    device = ", ".join(gpu.name for gpu in gpus) or "cpu"
    # llama.cpp picks a model's long or short RoPE factors by the size of the whole pool.
    long_rope = cells + -cells % 256 > (checkpoint.gguf_value("rope.scaling.original_context_length") or 0)
    libraries = Path(api.__file__).parent.glob("lib/*")
    capabilities = Capabilities(
        vocab_size=model.vocab_size,
        context=tokens,
        memory=memory,
        block_tokens=BLOCK_TOKENS,
        can_truncate=not costs.snapshot,
        max_span_tokens=context.max_batch_tokens,
        max_draft_tokens=max_draft_tokens,
        max_sequences=seqs - 1,
        fingerprint=fingerprint("llamacpp", device, layers, kv_type, long_rope, files=[*files, *libraries]),
        runtime="llamacpp",
        device=device,
    )
    if tokens < (wanted := options.context or model.trained_context):
        log.warning("The context is %d of the model's %d tokens; raise context or kv_memory for more", tokens, wanted)
    log.info(
        "llama.cpp runtime: %d layers offloaded, %d threads, context %d, %s of KV for %d tokens in up to %d sequences",
        *(layers, threads, tokens, format_size(blocks * costs.block + seqs * costs.seq), cells, seqs - 1),
    )
    return LlamaCppRuntime(context, blocks, costs, capabilities, threads)


def _place_layers(options: EngineOptions, block_count: object, weight_bytes: int) -> tuple[int, float]:
    """Returns how many layers go to the GPUs, and their fraction of all layers."""
    gpus = accelerators()
    total = block_count if isinstance(block_count, int) else 0
    if options.gpu_layers and not gpus:
        raise ModelError("gpu_layers: llama.cpp finds no GPU; build llama-cpp-python for yours (see docs/runtimes.md)")
    fitting = gpu_layers(total, weight_bytes, sum(gpu.free for gpu in gpus))
    layers = fitting if options.gpu_layers is None else min(options.gpu_layers, total + 1)
    return layers, layers / (total + 1)


def _measure_costs(probe: Context) -> ByteCosts:
    """Measures how a state grows, which works for any architecture. This also reads the weights into memory."""
    sizes = []
    for position in range(3):
        sizes.append((probe.size(0, partial=False), probe.size(0, partial=True)))
        if position < 2:
            probe.decode([SeqSpan(0, position, [0], 1)])
    (_, blank), (whole, partial), (longer, longer_partial) = sizes
    windowed = longer_partial - partial  # bytes per token
    window = windowed * probe.model.window
    recurrent = partial - windowed - blank
    return ByteCosts(
        block=max(_MIN_BLOCK_BYTES, (longer - whole - windowed) * BLOCK_TOKENS),
        snapshot=window + recurrent,
        seq=window + recurrent * (1 + probe.rollback),
    )
