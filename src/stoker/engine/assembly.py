"""From a launch to a loaded engine, and the registration that describes it."""

import logging
from pathlib import Path
from typing import Any

from stoker.engine.disk_cache import DiskCache
from stoker.engine.engine import Engine
from stoker.engine.grammar.compiler import GuideCompiler
from stoker.engine.kinship import shared_fingerprint
from stoker.engine.pooling import STEP_TOKENS, PoolingEngine
from stoker.engine.processors import Processors
from stoker.engine.speculation.loading import load_with_speculator, whole_kv_memory
from stoker.engine.split import Split
from stoker.engine.transfer import Rooms
from stoker.engine.worker import Worker
from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.installed import weight_files
from stoker.models.pooling import read_pooling
from stoker.models.reader import open_checkpoint
from stoker.models.tokenizer_reader import open_tokenizer
from stoker.options import EngineLaunch
from stoker.page_files import BLOCK_TOKENS
from stoker.runtimes.base import Capabilities
from stoker.wire.handshake import Offer, Registration, WireCapabilities
from stoker.wire.messages import MAX_TOP_LOGPROBS, OutputBatch
from stoker.wire.weights import weights_digest

log = logging.getLogger(__name__)

_STEP_SECONDS = 0.1
_WIRE = WireCapabilities(
    request_types=["add", "abort", "control"],
    output_columns=list(OutputBatch.__struct_fields__),
    finish_detail_keys=["type", "matched", "length", "message", "err_type", "status_code"],
    max_top_logprobs=MAX_TOP_LOGPROBS,
)


def assemble(launch: EngineLaunch) -> tuple[Worker[Any], Registration]:
    checkpoint = open_checkpoint(Path(launch.path))
    return (_pooling if read_pooling(checkpoint) else _generating)(checkpoint, launch)


def _generating(checkpoint: Checkpoint, launch: EngineLaunch) -> tuple[Engine, Registration]:
    processors = Processors(launch.options.logit_processors)
    runtime, speculator = load_with_speculator(checkpoint, launch.options)
    capabilities = runtime.capabilities
    # The checkpoint is opened again, since a GGUF file's vocabulary is tens of megabytes that few engines need.
    guides = GuideCompiler(
        lambda: open_tokenizer(open_checkpoint(Path(launch.path))), capabilities.vocab_size, checkpoint.end_tokens
    )
    offer, rooms = _offer(capabilities, launch, "generate"), None
    if offer.weights:
        offer.fingerprint = shared_fingerprint(runtime, offer.weights, checkpoint.config)
    if launch.role == "prefill":
        if not capabilities.fingerprint:
            raise ModelError(f"the {capabilities.runtime} runtime cannot export this model's state for another engine")
        rooms = Rooms(launch.bootstrap_host, launch.bootstrap_port, offer.fingerprint)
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


def _offer(capabilities: Capabilities, launch: EngineLaunch, task: str) -> Offer:
    features = {task: True, "exact": capabilities.exact}
    if task == "generate":
        features |= dict.fromkeys(("input_embeds", "hidden_states"), capabilities.hidden_size > 0)
        features |= {"images": bool(capabilities.vision), "mtp": capabilities.predicts}
        features |= {"state_export": bool(capabilities.fingerprint)}
    child = launch.supervised and launch.connect.startswith("ipc://")  # it meets only engines with its own files
    return Offer(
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
