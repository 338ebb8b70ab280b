"""From a checkpoint and options to a native runtime."""

import inspect
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from stoker._kernels import BLOCK_TOKENS, Device, Program, supported_isas
from stoker.errors import ModelError
from stoker.hardware import available_memory, default_threads
from stoker.models.checkpoint import VISION, Checkpoint
from stoker.options import EngineOptions, format_size
from stoker.runtimes.base import Capabilities, UnsupportedError
from stoker.runtimes.native.architectures import ARCHITECTURES, ENCODERS
from stoker.runtimes.native.kv.blocks import pages_for
from stoker.runtimes.native.layers.builder import Blocks
from stoker.runtimes.native.runtime import Decoder, NativeRuntime, SlottedRuntime, page_size
from stoker.runtimes.native.vision import Tower
from stoker.runtimes.native.weights.parameters import Parameters
from stoker.runtimes.native.weights.plan import Plan

log = logging.getLogger(__name__)


def load_native(
    checkpoint: Checkpoint, options: EngineOptions, *, headless: bool = False
) -> NativeRuntime | SlottedRuntime:
    """If `headless`, a step gives the hidden states in place of the logits."""
    if checkpoint.unsupported:
        raise UnsupportedError(f"{checkpoint.path}: {checkpoint.unsupported}")
    model_type = str(checkpoint.config.get("model_type"))
    if model_type not in ARCHITECTURES:
        raise UnsupportedError(
            f"{checkpoint.config_file}: the architecture {model_type!r} is not supported; "
            f"supported: {', '.join(ARCHITECTURES)}; from safetensors, to embed or rerank: {', '.join(ENCODERS)}"
        )
    schema, describe = ARCHITECTURES[model_type]
    with _blaming_the_model():
        config = checkpoint.settings(schema)
    context = options.context or config.max_position_embeddings
    if context > (longest := config.longest_context):
        raise ModelError(f"{checkpoint.config_file}: context {context} is more than the model's {longest} tokens")

    isa, threads = chosen_isa(), options.threads or default_threads()
    device = Device(isa, threads)

    def lay_out(parameters: Parameters, program: Program) -> tuple[Blocks[Any], Decoder]:
        blocks = Blocks(config, parameters, program, context, options, headless=headless)
        logits = describe(blocks)
        parameters.ignore_module(VISION)
        assert blocks.hidden is not None
        return blocks, Decoder(program, blocks.hidden if headless else logits, blocks.hidden, blocks.predicted)

    with _blaming_the_model():
        plan = Plan(checkpoint, device, lay_out, options.weights, config.norm_offset)
    weight_bytes = plan.weight_bytes
    pages, tokens = _count_pages(options, plan.sketch[0].program, weight_bytes)
    if tokens < context:  # the layers stay as they are, so that no bit depends on the free memory
        message = "KV memory holds %d tokens, so the context is lowered from %d for %s"
        log.warning(message, tokens, context, checkpoint.path)
    blocks, decoder = plan.build()
    program, tower = blocks.program, _find_tower(checkpoint, device, options, config.hidden_size)

    layout = (program.block_bytes, program.slot_bytes, options.kv_bits)
    fingerprint = _fingerprint(plan.identity, tower and tower.identity, config, blocks.rope_facts, isa, layout)
    capabilities = Capabilities(
        vocab_size=config.vocab_size,
        context=min(context, tokens),
        memory=pages * page_size(program),
        block_tokens=BLOCK_TOKENS,
        can_truncate=True,
        hidden_size=config.hidden_size if blocks.takes_inserts else 0,
        vision=tower.vision if tower else None,
        fingerprint=fingerprint,
        runtime="native",
        exact=True,
    )
    try:
        runtime = (SlottedRuntime if program.slot_bytes else NativeRuntime)(decoder, tower, pages, capabilities)
    except (OSError, OverflowError):
        raise ModelError(f"kv_memory {format_size(capabilities.memory)} is more than this machine has") from None
    log.info(
        "Native runtime: %s, %d threads, %s of weights, context %d, up to %s of KV for %d tokens",
        *(isa, threads, format_size(weight_bytes), capabilities.context, format_size(runtime.memory.size), tokens),
    )
    return runtime


@contextmanager
def _blaming_the_model() -> Iterator[None]:
    """No option would mend these mistakes, but another runtime might."""
    try:
        yield
    except ModelError as error:
        raise UnsupportedError(str(error)) from None


def _find_tower(checkpoint: Checkpoint, device: Device, options: EngineOptions, width: int) -> Tower | None:
    """The text model is of use without it."""
    try:
        return Tower(checkpoint, device, options.weights, width) if VISION in checkpoint.config else None
    except ModelError as error:
        log.warning("The model takes no images, because its vision tower cannot be loaded: %s", error)
        return None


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
    block_bytes = page_size(program)
    slot_pages = -(-program.slot_bytes // block_bytes)
    memory = options.kv_memory or max(0, available_memory() - weight_bytes) // 2
    tokens = options.context or BLOCK_TOKENS
    if (needed := (pages_for(tokens) + slot_pages) * block_bytes) > memory:
        raise ModelError(
            f"a context of {tokens} tokens needs {format_size(needed)} of KV memory, but there is "
            f"{format_size(memory)} beside {format_size(weight_bytes)} of weights; raise kv_memory or lower context"
        )
    return memory // block_bytes, (memory // block_bytes - slot_pages) * BLOCK_TOKENS
