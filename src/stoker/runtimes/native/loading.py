"""From a checkpoint and options to a native runtime."""

import inspect
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from stoker._kernels import PAGE_TOKENS, Device, Program, supported_isas
from stoker.errors import ModelError
from stoker.hardware import available_memory, default_threads
from stoker.models.checkpoint import Checkpoint
from stoker.options import EngineOptions, format_size
from stoker.runtimes.base import Capabilities
from stoker.runtimes.native.architectures import ARCHITECTURES
from stoker.runtimes.native.blocks import Blocks
from stoker.runtimes.native.packing import Packing
from stoker.runtimes.native.pages import pages_for
from stoker.runtimes.native.parameters import Parameters
from stoker.runtimes.native.runtime import NativeRuntime, SlottedRuntime, page_size
from stoker.runtimes.native.weight_cache import identify, packed_weights

log = logging.getLogger(__name__)


def load_native(checkpoint: Checkpoint, options: EngineOptions) -> NativeRuntime | SlottedRuntime:
    if checkpoint.unsupported:
        raise ModelError(f"{checkpoint.path}: {checkpoint.unsupported}")
    model_type = str(checkpoint.config.get("model_type"))
    if model_type not in ARCHITECTURES:
        raise ModelError(
            f"{checkpoint.config_file}: the architecture {model_type!r} is not supported; "
            f"supported: {', '.join(ARCHITECTURES)}"
        )
    if options.weights and checkpoint.format == "gguf":
        raise ModelError(f"{checkpoint.path}: the weights option is for safetensors; a GGUF file runs as it is stored")
    schema, describe = ARCHITECTURES[model_type]
    config = checkpoint.settings(schema)
    context = options.context or config.max_position_embeddings
    if context > (longest := config.longest_context):
        raise ModelError(f"{checkpoint.config_file}: context {context} is more than the model's {longest} tokens")

    isa, threads = chosen_isa(), options.threads or default_threads()
    device = Device(isa, threads)

    def build(packed: Callable[[Packing], NDArray[np.uint8]]) -> tuple[Blocks[Any], int]:
        parameters = Parameters(checkpoint, options.weights or "q8", config.norm_offset, packed)
        blocks = Blocks(config, parameters, Program(device), context, options)
        try:
            logits = describe(blocks)
        except ValueError as error:
            raise ModelError(f"{checkpoint.config_file}: unsupported model configuration: {error}") from None
        parameters.check_all_used()
        return blocks, logits

    # A dry run over untouched memory finds what to pack, and every mistake, before the slow part.
    blocks, _ = build(lambda packing: np.empty(packing.size, np.uint8))
    program, packings = blocks.program, list(blocks.parameters.packings)
    weight_bytes = sum(packing.size for packing in packings)
    pages, tokens = _count_pages(options, program, weight_bytes)
    if tokens < context:  # the layers stay as they are, so that no bit depends on the free memory
        message = "KV memory holds %d tokens, so the context is lowered from %d for %s"
        log.warning(message, tokens, context, checkpoint.path)
    blocks, logits = build(packed_weights(packings, device).__getitem__)
    program = blocks.program

    layout = (program.page_bytes, program.slot_bytes, options.kv_bits)
    fingerprint = _fingerprint(identify(packings), config, blocks.rope_facts, isa, layout)
    capabilities = Capabilities(
        vocab_size=config.vocab_size,
        context=min(context, tokens),
        memory=pages * page_size(program),
        block_tokens=PAGE_TOKENS,
        rewinds=True,
        fingerprint=fingerprint,
        runtime="native",
        exact=True,
    )
    try:
        runtime = (
            SlottedRuntime(program, logits, pages, capabilities, blocks.predicted)
            if program.slot_bytes
            else NativeRuntime(program, logits, pages, capabilities)
        )
    except (OSError, OverflowError):
        raise ModelError(f"kv_memory {format_size(capabilities.memory)} is more than this machine has") from None
    log.info(
        "Native runtime: %s, %d threads, %s of weights, context %d, up to %s of KV for %d tokens",
        *(isa, threads, format_size(weight_bytes), capabilities.context, format_size(runtime.memory.size), tokens),
    )
    return runtime


def _fingerprint(*facts: object) -> str:
    """The code is one of the facts: both the kernels and the way that layers are laid out on them."""
    digest = xxhash.xxh3_128(repr(facts).encode())
    for file in [Path(inspect.getfile(Device)), *sorted(Path(__file__).parent.rglob("*.py"))]:
        digest.update(file.read_bytes())
    return digest.hexdigest()


def chosen_isa() -> str:
    supported = supported_isas()
    isa = os.environ.get("STOKER_ISA", "").lower() or supported[0]
    if isa not in supported:
        raise ModelError(f"STOKER_ISA is {isa!r}, but this processor runs only {', '.join(supported)}")
    return isa


def _count_pages(options: EngineOptions, program: Program, weight_bytes: int) -> tuple[int, int]:
    """All pages, and the tokens that they hold beside one slot."""
    page_bytes = page_size(program)
    slot_pages = -(-program.slot_bytes // page_bytes)
    memory = options.kv_memory or max(0, available_memory() - weight_bytes) // 2
    tokens = options.context or PAGE_TOKENS
    if (needed := (pages_for(tokens) + slot_pages) * page_bytes) > memory:
        raise ModelError(
            f"a context of {tokens} tokens needs {format_size(needed)} of KV memory, but there is "
            f"{format_size(memory)} beside {format_size(weight_bytes)} of weights; raise kv_memory or lower context"
        )
    return memory // page_bytes, (memory // page_bytes - slot_pages) * PAGE_TOKENS
