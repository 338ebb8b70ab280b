"""Loads a model, and builds the engine for it."""

import logging
from pathlib import Path
from typing import Any

from stoker.block_files import BLOCK_TOKENS
from stoker.engine.adapters import AdapterCache
from stoker.engine.base import EngineBase
from stoker.engine.disagg import Disaggregation
from stoker.engine.engine import Engine
from stoker.engine.grammar.compiler import GrammarCompiler
from stoker.engine.kv_cache.disk import DiskCache
from stoker.engine.kv_cache.transfer import KVTransferServer
from stoker.engine.pooling import STEP_TOKENS, PoolingEngine
from stoker.engine.sampling.logit_processors import LogitProcessors
from stoker.engine.speculation.loading import load_with_speculator, total_kv_memory
from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.hub.digest import weights_digest
from stoker.models.hub.installed import weight_files
from stoker.models.pooling import read_named_reranker, read_pooling
from stoker.models.reader import open_checkpoint
from stoker.models.suppressed_tokens import suppressed_tokens
from stoker.models.tokenizers.loading import open_tokenizer
from stoker.options import EngineLaunch
from stoker.protocol.engine import EngineInfo, EngineSpec
from stoker.protocol.sampling import SAMPLER_FIELDS
from stoker.runtimes.base import Capabilities
from stoker.runtimes.loading import load_pooler

log = logging.getLogger(__name__)

_STEP_SECONDS = 0.1


def build_engine(launch: EngineLaunch) -> tuple[EngineBase[Any], EngineSpec]:
    checkpoint = open_checkpoint(Path(launch.path))
    for warning in checkpoint.warnings if launch.index == 0 else ():
        log.warning("%s: %s", launch.name, warning)
    return (_build_pooling if read_pooling(checkpoint) else _build_generation)(checkpoint, launch)


def _build_generation(checkpoint: Checkpoint, launch: EngineLaunch) -> tuple[Engine, EngineSpec]:
    processors = LogitProcessors(launch.options.logit_processors)
    runtime, speculator = load_with_speculator(checkpoint, launch.options)
    capabilities = runtime.capabilities
    # The checkpoint is opened again, since a GGUF file's vocabulary takes tens of megabytes that few engines need.
    grammars = GrammarCompiler(
        lambda: open_tokenizer(open_checkpoint(Path(launch.path))), capabilities.vocab_size, checkpoint.end_tokens
    )
    info = _info(capabilities, launch, "transcribe" if capabilities.speech else "generate")
    if read_named_reranker(checkpoint):
        info.features.append("rerank")
    if capabilities.speech and launch.role != "both":
        raise ModelError(f"{launch.name} is a speech model, so its engine cannot have the role {launch.role}")
    server = None
    if launch.role == "prefill":
        if not capabilities.fingerprint:
            raise ModelError(f"the {capabilities.runtime} runtime cannot export this model's state for another engine")
        server = KVTransferServer(launch.bootstrap_host, launch.bootstrap_port, info.fingerprint)
        info.bootstrap_host = launch.bootstrap_host
        info.bootstrap_port = server.server_address[1]
    engine = Engine(
        runtime,
        checkpoint.end_tokens,
        speculator,
        suppressed=suppressed_tokens(checkpoint),
        grammars=grammars,
        processors=processors,
        disagg=Disaggregation(info.fingerprint, server, launch.bootstrap_port),
        adapters=AdapterCache(runtime, list(launch.options.adapters.values())),
        max_running=launch.options.max_running,
        step_seconds=_STEP_SECONDS,
        disk=_open_disk_cache(capabilities, launch.options.disk_cache),
    )
    spec = _spec(capabilities, launch, info, engine.scheduler.step_tokens)
    spec.max_running = engine.scheduler.max_running
    spec.kv_tokens = engine.scheduler.total_blocks * capabilities.block_tokens
    return engine, spec


def _build_pooling(checkpoint: Checkpoint, launch: EngineLaunch) -> tuple[PoolingEngine, EngineSpec]:
    if launch.role != "both":
        raise ModelError(f"{launch.name} generates no text, so its engine cannot have the role {launch.role}")
    pooler = load_pooler(checkpoint, launch.options)
    info = _info(pooler.capabilities, launch, pooler.task)
    return PoolingEngine(pooler), _spec(pooler.capabilities, launch, info, STEP_TOKENS)


def _open_disk_cache(capabilities: Capabilities, limit: int | None) -> DiskCache | None:
    if capabilities.speech:  # An hour of audio would push gigabytes of prompts out of the cache.
        return None
    # With another block size, deleting a session would not find its files.
    if limit == 0 or not capabilities.fingerprint or capabilities.block_tokens != BLOCK_TOKENS:
        return None
    try:
        return DiskCache(capabilities.fingerprint, limit)
    except OSError as error:
        log.warning("Running without a disk cache: %s", error)
        return None


def _info(capabilities: Capabilities, launch: EngineLaunch, task: str) -> EngineInfo:
    features = {task: True, "exact": capabilities.exact}
    if task == "generate":
        features |= dict.fromkeys(("input_embeds", "hidden_states"), capabilities.hidden_size > 0)
        features |= {"images": bool(capabilities.vision), "mtp": capabilities.has_mtp, "lora": capabilities.has_lora}
        features |= {"state_export": bool(capabilities.fingerprint)}
    # A frontend's children all read the same files, so they need no digest of the weights.
    is_child = launch.supervised and launch.connect.startswith("ipc://")
    return EngineInfo(
        runtime=capabilities.runtime,
        device=capabilities.device,
        features=[name for name, offered in features.items() if offered],
        vocab_size=capabilities.vocab_size,
        hidden_size=capabilities.hidden_size,
        reads_repeated_fields=True,
        sampler_fields=list(SAMPLER_FIELDS),
        kv_memory=launch.options.kv_memory or total_kv_memory(capabilities.memory, launch.options),
        weights="" if is_child else weights_digest(weight_files(Path(launch.path))),
        fingerprint=capabilities.fingerprint,
        role=launch.role,
    )


def _spec(capabilities: Capabilities, launch: EngineLaunch, info: EngineInfo, step_tokens: int) -> EngineSpec:
    return EngineSpec(
        model_name=launch.name,
        version="stoker",
        context=capabilities.context,
        step_tokens=step_tokens,
        block_tokens=capabilities.block_tokens,
        info=info,
    )
