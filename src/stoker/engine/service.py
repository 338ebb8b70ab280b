"""An engine on the wire: read what has arrived, take a step, send its rows."""

import gc
import logging
from contextlib import closing
from pathlib import Path

from stoker.engine.control import answer_control
from stoker.engine.disk_cache import DiskCache
from stoker.engine.engine import Engine
from stoker.engine.grammar.compiler import GuideCompiler
from stoker.engine.speculation.loading import load_with_speculator
from stoker.models.reader import open_checkpoint
from stoker.models.tokenizer_reader import open_tokenizer
from stoker.options import EngineLaunch, EngineOptions
from stoker.runtimes.base import Runtime
from stoker.wire.codec import Abort, UndecodableError
from stoker.wire.control import Control
from stoker.wire.engine_link import EngineLink
from stoker.wire.messages import Offer, Registration
from stoker.wire.rows import Row, to_batch

log = logging.getLogger(__name__)

_STEP_SECONDS = 0.1


def serve(launch: EngineLaunch) -> None:
    checkpoint = open_checkpoint(Path(launch.path))
    runtime, speculator = load_with_speculator(checkpoint, launch.options)
    guides = GuideCompiler(
        lambda: open_tokenizer(open_checkpoint(Path(launch.path))),
        runtime.capabilities.vocab_size,
        checkpoint.end_tokens,
    )
    engine = Engine(
        runtime,
        checkpoint.end_tokens,
        speculator,
        guides=guides,
        max_running=launch.options.max_running,
        step_seconds=_STEP_SECONDS,
        disk=_open_disk_cache(runtime, launch.options),
    )
    del checkpoint  # a GGUF file's vocabulary is tens of megabytes of strings
    gc.freeze()
    if not launch.supervised:
        log.info("Waiting for a frontend at %s", launch.connect)

    with closing(EngineLink(launch.connect, launch.index, _registration(engine, launch))) as link:

        def send(rows: list[Row]) -> None:
            if rows:
                link.send(to_batch(rows, engine.load(launch.index)))

        while True:
            replies: list[Row] = []
            for message in link.receive(wait_ms=None if engine.idle else 2 if engine.only_compiling else 0):
                if isinstance(message, Abort):
                    replies += engine.abort(message.rids)
                elif isinstance(message, Control):
                    link.send(answer_control(engine, message))
                elif isinstance(message, UndecodableError):
                    if message.rid is None:
                        log.warning("Dropped a message: %s", message)
                        continue
                    replies += (
                        engine.refuse(message.rid, f"the request does not decode: {message}")
                    )
                else:
                    replies += engine.add(message)
            send(replies)
            send(engine.step())


def _open_disk_cache(runtime: Runtime, options: EngineOptions) -> DiskCache | None:
    try:
        return (
            None
            if options.disk_cache == 0 or not runtime.capabilities.fingerprint
            else DiskCache(runtime.capabilities.fingerprint, options.disk_cache)
        )
    except OSError as error:
        log.warning("Running without a disk cache: %s", error)
        return None


def _registration(engine: Engine, launch: EngineLaunch) -> Registration:
    scheduler = engine.scheduler
    capabilities = scheduler.runtime.capabilities
    kv_tokens = scheduler.total_blocks * capabilities.block_tokens
    return Registration(
        max_model_len=capabilities.context,
        num_gpu_blocks=scheduler.total_blocks,
        prefix_granularity=capabilities.block_tokens,
        dtype="float16",
        vllm_version="stoker",
        data_parallel_rank=launch.index,
        max_num_seqs=scheduler.max_running,
        max_num_batched_tokens=scheduler.step_tokens,
        instance_id=launch.name,
        kv_cache_size_tokens=kv_tokens,
        kv_cache_max_concurrency=kv_tokens / capabilities.context,
        stoker=Offer(
            runtime=capabilities.runtime,
            device=capabilities.device,
            features=["generate", *["exact"] * capabilities.exact],
            vocab_size=capabilities.vocab_size,
            kv_memory=launch.options.kv_memory or capabilities.memory,
            fingerprint=capabilities.fingerprint,
        ),
    )
