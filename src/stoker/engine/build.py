"""From a launch to a loaded engine, and the registration that describes it."""

import logging
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from stoker.block_files import BLOCK_TOKENS
from stoker.engine.base import EngineBase
from stoker.engine.disagg import Split
from stoker.engine.engine import Engine
from stoker.engine.grammar.compiler import GrammarCompiler
from stoker.engine.kv_cache.disk import DiskCache
from stoker.engine.kv_cache.transfer import KVTransferServer
from stoker.engine.pooling import STEP_TOKENS, PoolingEngine
from stoker.engine.sampling.logit_processors import Processors
from stoker.engine.speculation.loading import load_with_speculator, whole_kv_memory
from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.hub.installed import weight_files
from stoker.models.pooling import read_pooling
from stoker.models.reader import open_checkpoint
from stoker.models.tokenizers.loading import open_tokenizer
from stoker.options import EngineLaunch
from stoker.protocol.request import MAX_TOP_LOGPROBS
from stoker.runtimes.base import Capabilities, Runtime, Span
from stoker.wire.handshake import EngineInfo, Registration, WireCapabilities
from stoker.wire.messages import OutputBatch
from stoker.wire.weights import weights_digest


def shared_fingerprint(runtime: Runtime, weights: str, config: dict[str, Any]) -> str:
    """A runtime's own names its files as they lie on this disk, so no two hosts would agree on it.

    What it computes for one block stands for its quantization, layout and instruction set. That needs an exact runtime.
    """
    capabilities = runtime.capabilities
    length = capabilities.block_tokens
    if not capabilities.exact or not capabilities.fingerprint or capabilities.context < length:
        return capabilities.fingerprint
    state = runtime.new_state()
    try:
        if not runtime.reserve(state, length):
            return capabilities.fingerprint
        tokens = [position * 7919 % capabilities.vocab_size for position in range(length)]
        logits = runtime.step([Span(state, tokens, 1)]).tobytes()
        facts = version("stoker"), weights, config, capabilities.vision, len(runtime.export_state(state, 0))
        return xxhash.xxh3_128_hexdigest(repr(facts).encode() + logits)
    finally:
        runtime.free(state)


log = logging.getLogger(__name__)

_STEP_SECONDS = 0.1
_WIRE = WireCapabilities(
    request_types=["add", "abort", "control"],
    output_columns=list(OutputBatch.__struct_fields__),
    finish_detail_keys=["type", "matched", "length", "message", "err_type", "status_code"],
    max_top_logprobs=MAX_TOP_LOGPROBS,
)


def assemble(launch: EngineLaunch) -> tuple[EngineBase[Any], Registration]:
    checkpoint = open_checkpoint(Path(launch.path))
    return (_pooling if read_pooling(checkpoint) else _generating)(checkpoint, launch)


def _generating(checkpoint: Checkpoint, launch: EngineLaunch) -> tuple[Engine, Registration]:
    processors = Processors(launch.options.logit_processors)
    runtime, speculator = load_with_speculator(checkpoint, launch.options)
    capabilities = runtime.capabilities
    # The checkpoint is opened again, since a GGUF file's vocabulary is tens of megabytes that few engines need.
    guides = GrammarCompiler(
        lambda: open_tokenizer(open_checkpoint(Path(launch.path))), capabilities.vocab_size, checkpoint.end_tokens
    )
    offer, rooms = _offer(capabilities, launch, "generate"), None
    if offer.weights:
        offer.fingerprint = shared_fingerprint(runtime, offer.weights, checkpoint.config)
    if launch.role == "prefill":
        if not capabilities.fingerprint:
            raise ModelError(f"the {capabilities.runtime} runtime cannot export this model's state for another engine")
        rooms = KVTransferServer(launch.bootstrap_host, launch.bootstrap_port, offer.fingerprint)
        offer.bootstrap_host, offer.bootstrap_port = launch.bootstrap_host, rooms.server_address[1]
    engine = Engine(
        runtime,
        checkpoint.end_tokens,
        speculator,
        guides=guides,
        processors=processors,
        split=Split(offer.fingerprint, rooms, launch.bootstrap_port),
        max_running=launch.options.max_running,
        step_seconds=_STEP_SECONDS,
        disk=_open_disk_cache(capabilities, launch.options.disk_cache),
    )
    scheduler = engine.scheduler
    kv_tokens = scheduler.total_blocks * capabilities.block_tokens
    return engine, _registration(
        capabilities,
        launch,
        stoker=offer,
        num_gpu_blocks=scheduler.total_blocks,
        max_num_seqs=scheduler.max_running,
        max_num_batched_tokens=scheduler.step_tokens,
        kv_cache_size_tokens=kv_tokens,
        kv_cache_max_concurrency=kv_tokens / capabilities.context,
    )


def _pooling(checkpoint: Checkpoint, launch: EngineLaunch) -> tuple[PoolingEngine, Registration]:
    from stoker.runtimes.pooling import load_pooler

    if launch.role != "both":
        raise ModelError(f"{launch.name} generates no text, so its engine cannot have the role {launch.role}")
    pooler = load_pooler(checkpoint, launch.options)
    offer = _offer(pooler.capabilities, launch, pooler.task)
    registration = _registration(pooler.capabilities, launch, stoker=offer, max_num_batched_tokens=STEP_TOKENS)
    return PoolingEngine(pooler), registration


def _open_disk_cache(capabilities: Capabilities, limit: int | None) -> DiskCache | None:
    # With other blocks, deleting a session would not find its files.
    if limit == 0 or not capabilities.fingerprint or capabilities.block_tokens != BLOCK_TOKENS:
        return None
    try:
        return DiskCache(capabilities.fingerprint, limit)
    except OSError as error:
        log.warning("Running without a disk cache: %s", error)
        return None


def _offer(capabilities: Capabilities, launch: EngineLaunch, task: str) -> EngineInfo:
    features = {task: True, "exact": capabilities.exact}
    if task == "generate":
        features |= dict.fromkeys(("input_embeds", "hidden_states"), capabilities.hidden_size > 0)
        features |= {"images": bool(capabilities.vision), "mtp": capabilities.has_mtp}
        features |= {"state_export": bool(capabilities.fingerprint)}
    child = launch.supervised and launch.connect.startswith("ipc://")  # it meets only engines with its own files
    return EngineInfo(
        runtime=capabilities.runtime,
        device=capabilities.device,
        features=[name for name, offered in features.items() if offered],
        vocab_size=capabilities.vocab_size,
        kv_memory=launch.options.kv_memory or whole_kv_memory(capabilities.memory, launch.options),
        weights="" if child else weights_digest(weight_files(Path(launch.path))),
        fingerprint=capabilities.fingerprint,
        role=launch.role,
    )


def _registration(capabilities: Capabilities, launch: EngineLaunch, **own: Any) -> Registration:
    return Registration(
        max_model_len=capabilities.context,
        prefix_granularity=capabilities.block_tokens,
        dtype="float16",
        vllm_version="stoker",
        data_parallel_rank=launch.index,
        instance_id=launch.name,
        capabilities=_WIRE,
        **own,
    )
