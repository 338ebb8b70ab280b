"""Builds the native runtime for a checkpoint."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import structs

from stoker._kernels import BLOCK_TOKENS, MAX_DRAFT_TOKENS, MAX_WINDOWED_SPAN
from stoker.errors import ModelError
from stoker.graph.graph import Graph
from stoker.graph.operations import RopeTable
from stoker.models.checkpoint import Checkpoint
from stoker.models.families import DECODERS, ENCODERS, MTP_HEADS
from stoker.models.families.vision.config import VISION
from stoker.models.footprint import estimate, max_span, native_kv_bits
from stoker.models.formats.quantized.tensor import QuantizedTensor
from stoker.models.mtp_head import mtp_head_path, open_mtp_head, with_mtp_head
from stoker.models.speech import read_speech, speech_options
from stoker.models.vision import read_vision
from stoker.options import EngineOptions, format_size
from stoker.runtimes.base import Capabilities, UnsupportedError
from stoker.runtimes.fingerprint import fingerprint
from stoker.runtimes.native.architectures import find_graph
from stoker.runtimes.native.cpu import CpuBackend
from stoker.runtimes.native.layers.builder import ModelBuilder
from stoker.runtimes.native.placement import choose_gpu, place
from stoker.runtimes.native.runtime import NativeRuntime
from stoker.runtimes.native.speech import SpeechRuntime
from stoker.runtimes.native.vision import VisionModel
from stoker.runtimes.native.weights.parameters import Parameters
from stoker.runtimes.native.weights.plan import WeightPlan
from stoker.runtimes.sizing import blocks_for, check_context, lower_context

log = logging.getLogger(__name__)


def load_native(checkpoint: Checkpoint, options: EngineOptions, *, headless: bool = False) -> NativeRuntime:
    if checkpoint.unsupported:
        raise UnsupportedError(f"{checkpoint.path}: {checkpoint.unsupported}")
    if checkpoint.model_type not in DECODERS:
        raise UnsupportedError(
            f"{checkpoint.config_file}: the architecture {checkpoint.model_type!r} is not supported; "
            f"supported: {', '.join(DECODERS)}; to embed or rerank: {', '.join(ENCODERS)}"
        )
    family = DECODERS[checkpoint.model_type]
    if speech := read_speech(checkpoint):
        options = _sized_for_speech(checkpoint, options)
    cpu = CpuBackend(options.threads)
    kv_bits = native_kv_bits(checkpoint, options)
    if options.kv_bits not in (None, kv_bits):
        log.warning("kv_bits %d is not used, because latent attention needs %d bits", options.kv_bits, kv_bits)

    def build(head: Checkpoint | None, params: Parameters, graph: Graph) -> ModelBuilder[Any]:
        images = vision.config if vision else None
        graph.max_span = max_span(images)
        model = ModelBuilder(config, params, graph, context, options, kv_bits, headless, images)
        logits = find_graph(family.graph)(model)
        if head and (head_family := MTP_HEADS.get(head.model_type)):
            find_graph(head_family.graph)(model, head.parse_config(head_family.config))
        params.ignore_module(VISION)
        model.output = model.hidden if headless else logits
        for output in (model.output, model.hidden, model.mtp_logits, model.mtp_hidden):
            if output is not None:
                graph.mark_output(output)
        return model

    def make_plan(head: Checkpoint | None) -> WeightPlan[ModelBuilder[Any]]:
        source = with_mtp_head(checkpoint, head) if head else checkpoint
        return WeightPlan(source, cpu, partial(build, head), options.weights, config.norm_offset)

    try:
        config = checkpoint.parse_config(family.config)
        context = options.context or config.max_position_embeddings
        vision = _load_vision(checkpoint, cpu, options)
        plan, head_problem = _plan(checkpoint, "off" if headless else options.speculate, make_plan)
    except ModelError as error:  # no option would fix these errors, but another runtime may accept the model
        raise UnsupportedError(str(error)) from None
    _warn_of_kept_layouts(checkpoint, options)
    if head_problem:
        if options.speculate == "mtp":
            raise ModelError(head_problem)
        log.warning("%s; the model runs without it", head_problem)
    check_context(checkpoint, context, config.max_context)
    if options.lora and (gpu := choose_gpu(options)):
        log.warning("%s runs on the CPU, and not on the %s: adapters need the CPU", checkpoint.path, gpu.name)
        options = structs.replace(options, device="cpu")
    backend, program, pool, tokens, device, step_tokens, logits_bytes = place(plan, options, context)
    usable = lower_context(checkpoint, context, tokens)  # the graph keeps `context`, so no bit depends on free memory
    model = plan.model
    # A head with keys and values of its own is part of what the disk cache holds.
    hashed = plan.checkpoint if model.mtp_hidden is None else checkpoint
    if vision and device != "cpu":
        log.warning("The text model runs on %s, but its vision encoder can run only on the CPU", device)

    capabilities = Capabilities(
        vocab_size=config.vocab_size,
        context=usable,
        memory=pool.size,
        block_tokens=BLOCK_TOKENS,
        can_truncate=not model.graph.slot_bytes,
        has_mtp=model.mtp_logits is not None,
        has_lora=backend is cpu,
        hidden_size=config.hidden_size if model.takes_input_embeds else 0,
        vision=vision.info if vision else None,
        fingerprint=_fingerprint(hashed, vision, plan.graph, plan.weights, kv_bits),
        runtime="native",
        device=device,
        step_tokens=step_tokens,
        logits_bytes=logits_bytes,
        exact=True,
    )
    if model.graph.slot_bytes:
        capabilities = replace(capabilities, max_span_tokens=MAX_WINDOWED_SPAN, max_draft_tokens=MAX_DRAFT_TOKENS)
    if speech:
        # Preemption would lose the encoder's work, so only as many run as KV memory can hold in full.
        windows = tokens // (blocks_for(usable) * BLOCK_TOKENS)
        capabilities = replace(capabilities, speech=speech, max_sequences=windows, has_lora=False)
        if extra := config.vocab_size - speech.timestamps.stop:
            log.warning("%s never writes the %d tokens that follow its timestamps", checkpoint.path, extra)
    log.info(
        "Native runtime: %s, %s of weights, context %d, up to %s of %d-bit KV for %d tokens",
        f"{cpu.isa}, {cpu.threads} threads" if backend is cpu else device,
        *(format_size(plan.weight_bytes), usable, format_size(pool.size), kv_bits, tokens),
    )
    if speech:
        return SpeechRuntime(plan, program, pool, capabilities)
    return NativeRuntime(model, backend, program, pool, vision, capabilities, plan.check_pack)


def _sized_for_speech(checkpoint: Checkpoint, options: EngineOptions) -> EngineOptions:
    options, warnings = speech_options(checkpoint, options)
    for warning in warnings:
        log.warning("%s", warning)
    footprint = estimate(checkpoint, options)
    window = footprint.context_bytes
    if (memory := options.kv_memory or footprint.default_kv) < window:
        needs = f"needs {format_size(window)} of KV memory for one window of audio"
        raise ModelError(f"{checkpoint.path} {needs}, but kv_memory is {format_size(memory)}")
    # Audio is rarely sent twice, so more memory would only fill up with blocks that nobody needs.
    memory = min(memory, options.max_running * window)
    return structs.replace(options, context=footprint.context, kv_memory=memory)


def _warn_of_kept_layouts(checkpoint: Checkpoint, options: EngineOptions) -> None:
    if weights := options.weights:
        kept = {one.kept_layout(weights) for one in checkpoint.tensors.values() if isinstance(one, QuantizedTensor)}
        if names := " and ".join(sorted(kept - {"", "Q8_0"})):
            log.warning("weights=%s does not apply to the matrices that %s holds without loss", weights, names)


def _plan(
    checkpoint: Checkpoint, speculate: str, make_plan: Callable[[Checkpoint | None], WeightPlan[ModelBuilder[Any]]]
) -> tuple[WeightPlan[ModelBuilder[Any]], str]:
    """Includes the model's separate MTP head, if it has one. If that does not fit, it also returns why."""
    if not (path := mtp_head_path(checkpoint, speculate)):
        return make_plan(None), ""
    try:
        plan = make_plan(open_mtp_head(path, checkpoint))
        if plan.model.mtp_logits is None:
            raise ModelError("this architecture's MTP head is not supported")
    except ModelError as error:
        return make_plan(None), f"{path} cannot be the MTP head of {checkpoint.path}: {error}"
    log.info("Using the MTP head %s", path)
    return plan, ""


def _fingerprint(checkpoint: Checkpoint, vision: VisionModel | None, graph: Graph, weights: str, kv_bits: int) -> str:
    """Hashes the model's files and not the graph, which a later release may arrange differently for the same bits."""
    tables = (operation for section in graph.sections for operation in section if isinstance(operation, RopeTable))
    frequencies = sorted({tuple(table.frequencies.tolist()) for table in tables})  # They can depend on the context.
    kv_format = kv_bits, graph.block_bytes, graph.slot_bytes
    settings = checkpoint.stored_config, weights, frequencies, kv_format
    files = {*checkpoint.weight_files, *(vision.files if vision else ())}
    return fingerprint("native", *settings, files=files)


def _load_vision(checkpoint: Checkpoint, cpu: CpuBackend, options: EngineOptions) -> VisionModel | None:
    try:
        return VisionModel(part, cpu, options.weights) if (part := read_vision(checkpoint)) else None
    except ModelError as error:  # the text model is still useful
        log.warning("The model takes no images, because its vision encoder cannot be loaded: %s", error)
        return None
