"""Disaggregated prefill: one engine computes a prompt's KV blocks, and another fetches them and decodes."""

import secrets
import uuid

from msgspec.structs import replace

from stoker.block_files import BLOCK_TOKENS
from stoker.engine_client.registry import EngineHandle
from stoker.protocol.request import GenerationRequest, KVTransfer

_MIN_UNCACHED_TOKENS = 2 * BLOCK_TOKENS  # The decode engine computes the last block anyway.
_WILDCARDS = (None, "", "0.0.0.0", "::")


def can_prefill_for(prefill_engine: EngineHandle, decode_engine: EngineHandle) -> bool:
    source, target = prefill_engine.info, decode_engine.info
    if not source or not target or source.role != "prefill" or not source.bootstrap_port:
        return False
    return bool(source.fingerprint) and source.fingerprint == target.fingerprint


def worth_disaggregating(request: GenerationRequest, cached_blocks: int) -> bool:
    """False if little is left to compute, if the request needs more than KV blocks, or if it has a deadline."""
    scores_prompt = request.logprobs and request.logprobs.prompt_start >= 0
    if scores_prompt or request.input_embeds or request.return_hidden_states or request.start_by:
        return False
    return len(request.prompt_ids) + len(request.output_ids) - cached_blocks * BLOCK_TOKENS > _MIN_UNCACHED_TOKENS


def disaggregate(
    request: GenerationRequest, prefill_engine: EngineHandle
) -> tuple[GenerationRequest, GenerationRequest]:
    """Returns the request for the decode engine, and the one for the prefill engine."""
    info = prefill_engine.info
    assert info
    host = (prefill_engine.connection.host or "127.0.0.1") if info.bootstrap_host in _WILDCARDS else info.bootstrap_host
    request = replace(request, kv_transfer=KVTransfer(host, info.bootstrap_port, secrets.randbits(64)))
    return request, request.prefill_only(uuid.uuid4().hex)
