"""Puts a model's weights, buffers and KV memory on a GPU if one can take them, and otherwise on the CPU."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from stoker._kernels import BLOCK_TOKENS
from stoker.errors import DeviceError, ModelError
from stoker.graph.graph import Graph, assign_memory
from stoker.graph.operations import Experts
from stoker.hardware import available_memory
from stoker.models.footprint import pool_layout
from stoker.models.hub.installed import stored_size
from stoker.models.runtime_choice import built_for_accelerator
from stoker.options import EngineOptions, format_size
from stoker.runtimes.base import Capabilities
from stoker.runtimes.native.backend import Backend, Program
from stoker.runtimes.native.cuda.backend import CudaBackend
from stoker.runtimes.native.cuda.discovery import wanted_gpu
from stoker.runtimes.native.cuda.driver import Gpu
from stoker.runtimes.native.kv import BlockPool, SlottedPool
from stoker.runtimes.native.self_test.comparison import compare_with_cpu
from stoker.runtimes.native.weights.plan import WeightPlan
from stoker.runtimes.sizing import blocks_for, check_kv_memory

log = logging.getLogger(__name__)

_STEP_TOKENS_PER_THREAD = 32
_MAX_CPU_STEP_TOKENS = 1024
_CPU_ACTIVATION_BYTES = 96 << 20  # A step grows beyond the default size only within this memory.
_GPU_STEP_TOKENS = 2048
_GPU_RESERVE = 512 << 20  # for the sampler and CUDA graphs, which grow with use
_MIN_GPU_CONTEXT = 4096  # With room for fewer tokens, the CPU serves better.


class Placement(NamedTuple):
    backend: Backend
    program: Program
    pool: BlockPool
    tokens: int  # the most that one sequence can have
    device: str = Capabilities.device
    step_tokens: int = Capabilities.step_tokens
    logits_bytes: int = Capabilities.logits_bytes


def place(plan: WeightPlan[Any], options: EngineOptions, context: int) -> Placement:
    if gpu := choose_gpu(options):
        try:
            return _place_on_gpu(gpu, plan, options, context)
        except DeviceError as error:
            can_split = plan.checkpoint.format == "gguf" and built_for_accelerator("llamacpp")
            advice = "; runtime llamacpp can put a part of it on the GPU" if can_split else ""
            log.warning("%s runs on the CPU, and not on the %s: %s%s", plan.checkpoint.path, gpu.name, error, advice)
    memory = options.kv_memory or max(0, available_memory() - plan.weight_bytes) // 2
    try:
        pool, tokens = _make_pool(plan.cpu, plan, options, memory)
    except (OSError, OverflowError):
        raise ModelError(f"kv_memory {format_size(memory)} is more than this machine has") from None
    step_tokens = cpu_step_tokens(plan.graph, plan.cpu.threads)
    logits_bytes = Capabilities.logits_bytes * step_tokens // Capabilities.step_tokens
    return Placement(plan.cpu, plan.compile(), pool, tokens, step_tokens=step_tokens, logits_bytes=logits_bytes)


def cpu_step_tokens(graph: Graph, threads: int) -> int:
    """More threads finish a step sooner, so it needs more tokens to outweigh its serial parts."""
    if graph.slot_bytes:  # A slot has room for only so many new tokens.
        return Capabilities.step_tokens
    allocations = dict(zip(assign_memory(graph.buffers), graph.buffers, strict=True))
    floats = sum(buffer.width for buffer in allocations.values() if not buffer.gathered)
    # Each of a token's experts has a row of inputs and a row of hidden values, in scratch memory that layers share.
    mixtures = (operation for operation in graph.sections[0] if isinstance(operation, Experts))
    rows = ((graph.buffers[mixture.chosen].width, mixture.experts[0].gate) for mixture in mixtures)
    floats += max((top_k * (gate.columns + gate.rows) for top_k, gate in rows), default=0)
    tokens = min(_STEP_TOKENS_PER_THREAD * threads, _MAX_CPU_STEP_TOKENS, _CPU_ACTIVATION_BYTES // (4 * floats))
    return max(Capabilities.step_tokens, tokens // BLOCK_TOKENS * BLOCK_TOKENS)


def choose_gpu(options: EngineOptions) -> Gpu | None:
    try:
        return wanted_gpu(options)
    except DeviceError as error:
        if options.device != "auto":
            raise ModelError(f"device {options.device} cannot be used: {error}") from None
        log.warning("The model runs on the CPU, because the GPU cannot be used: %s", error)
        return None


def _place_on_gpu(gpu: Gpu, plan: WeightPlan[Any], options: EngineOptions, context: int) -> Placement:
    backend, graph = CudaBackend(gpu), plan.graph
    factor = 2 if graph.slot_bytes else 1  # Slots have memory of their own, as large as the pool.
    least = min(_kv_bytes(graph, options.context or min(context, _MIN_GPU_CONTEXT)), options.kv_memory or 1 << 63)

    def room_for_kv(weight_bytes: int) -> int:
        free = backend.device.free_memory()
        if (room := (free - weight_bytes - _GPU_RESERVE) // factor) < least:
            needs = {"the weights": weight_bytes, "KV memory": factor * least, "scratch memory": _GPU_RESERVE}
            listed = ", ".join(f"{format_size(size)} for {name}" for name, size in needs.items() if size)
            raise DeviceError(f"{format_size(free)} is free there, but it needs {listed}")
        return room

    room_for_kv(plan.weight_bytes)  # This refuses a model that is too large before it is copied.
    compare_with_cpu(backend, plan.cpu, graph)
    program = backend.compile(graph, plan.map_weights())
    program.reserve(_GPU_STEP_TOKENS, max(64, options.max_running))
    room = room_for_kv(0)
    if options.draft_model:  # It is loaded next.
        room -= (stored_size(Path(options.draft_model)) + _GPU_RESERVE) // factor
    whole_context = _kv_bytes(graph, context)
    wanted = options.kv_memory or min(max(room // 2, whole_context), options.max_running * whole_context)
    memory = max(least, min(wanted, room * 3 // 4))  # The rest is left to other models and programs.
    if options.kv_memory and memory < wanted:
        log.info("KV memory is lowered from %s to %s to fit the %s", *map(format_size, (wanted, memory)), gpu.name)
    pool, tokens = _make_pool(backend, plan, options, memory)
    return Placement(backend, program, pool, tokens, f"cuda:{gpu.ordinal}", _GPU_STEP_TOKENS)


def _kv_bytes(graph: Graph, tokens: int) -> int:
    block_bytes, slot_blocks = pool_layout(graph)
    return (blocks_for(tokens) + slot_blocks) * block_bytes


def _make_pool(backend: Backend, plan: WeightPlan[Any], options: EngineOptions, memory: int) -> tuple[BlockPool, int]:
    """Also returns how many tokens one sequence can have."""
    tokens = options.context or BLOCK_TOKENS
    check_kv_memory(
        tokens, _kv_bytes(plan.graph, tokens), memory, f" beside {format_size(plan.weight_bytes)} of weights"
    )
    block_bytes, slot_blocks = pool_layout(plan.graph)
    storage = backend.allocate_kv(memory // block_bytes, block_bytes, plan.graph.slot_bytes)
    return (SlottedPool if slot_blocks else BlockPool)(storage), (storage.blocks - slot_blocks) * BLOCK_TOKENS
