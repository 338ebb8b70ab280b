"""Split prefill and decode: a request's twin has a prefill engine compute the prompt, and offer its pages in a room."""

import secrets
import uuid

from msgspec.structs import replace

from stoker.engine_client.registry import EngineHandle
from stoker.engine_client.router import BLOCK_TOKENS
from stoker.wire.messages import GenerateRequest, SamplingParams

_SHORTEST_SPLIT = 2 * BLOCK_TOKENS  # the decode engine computes the last block anyway
_WILDCARDS = (None, "", "0.0.0.0", "::")


def feeds(prefill: EngineHandle, decode: EngineHandle) -> bool:
    ours, theirs = prefill.offer, decode.offer
    if not ours or not theirs or ours.role != "prefill" or not ours.bootstrap_port:
        return False
    return bool(ours.fingerprint) and ours.fingerprint == theirs.fingerprint


def worth_splitting(request: GenerateRequest, cached_blocks: int) -> bool:
    """Not if little is left to compute, if pages alone cannot serve it, or if it must not wait."""
    extras = request.sampling_params.custom_params or {}
    scored = request.return_logprob and request.logprob_start_len >= 0
    if scored or request.input_embeds or request.return_hidden_states or extras.get("pool") or extras.get("start_by"):
        return False
    return len(request.input_ids or ()) - cached_blocks * BLOCK_TOKENS > _SHORTEST_SPLIT


def split(request: GenerateRequest, prefill: EngineHandle) -> tuple[GenerateRequest, GenerateRequest]:
    """The request for the decode engine, and its twin."""
    assert prefill.offer
    host, port = prefill.offer.bootstrap_host, prefill.offer.bootstrap_port
    if host in _WILDCARDS:
        host = prefill.link.host or "127.0.0.1"
    request = replace(request, bootstrap_host=host, bootstrap_port=port, bootstrap_room=secrets.randbits(64))
    twin = replace(
        request,
        rid=uuid.uuid4().hex,
        sampling_params=SamplingParams(max_new_tokens=0, custom_params=request.sampling_params.custom_params),
        return_logprob=False,
        top_logprobs_num=0,
        token_ids_logprob=None,
        custom_logit_processor=None,
    )
    return request, twin
