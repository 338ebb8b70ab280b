"""What a foreign (non-Stoker) engine cannot do or does differently."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from stoker.protocol.engine import EngineSpec
from stoker.protocol.output import EngineOutput
from stoker.protocol.request import EngineRequest, GenerationRequest, PoolingRequest
from stoker.protocol.sampling import PENALTIES, any_set
from stoker.wire.requests import STOKER_ONLY_SAMPLER_FIELDS

_GBNF = re.compile(r"^\s*root\s*::=", re.MULTILINE)
_STOKER_ONLY = ("cache_salt", "return_hidden_states", "input_embeds", "custom_logit_processor", "images", "session")
_DEFAULT_PRIORITIES = ("agent", "completion")  # A request gets one of these without asking for it.


class Unsupported(NamedTuple):
    param: str
    description: str = ""


def find_unsupported(request: EngineRequest, spec: EngineSpec) -> Iterator[Unsupported]:
    """Yields what an engine would ignore or get wrong.

    A Stoker engine checks requests itself, except for adapters and sampler fields, which may be newer than it.
    """
    if isinstance(request, GenerationRequest):
        unread = STOKER_ONLY_SAMPLER_FIELDS.difference((spec.info and spec.info.sampler_fields) or ())
        yield from (Unsupported(name) for name in sorted(unread) if any_set(request.sampler, [name]))
        if request.adapter and not (spec.info and "lora" in spec.info.features):
            yield Unsupported("adapter", "LoRA adapters, which need the native runtime, the CPU and a text generator")
    if spec.info:
        return
    if isinstance(request, PoolingRequest):
        yield Unsupported("input", "embeddings and reranking")
        return
    if request.thinking_budget is not None:
        yield Unsupported("thinking_budget")
    if request.start_by:
        yield Unsupported("fim_deadline_ms")
    if request.priority not in _DEFAULT_PRIORITIES:
        yield Unsupported("priority")
    yield from (Unsupported(name) for name in _STOKER_ONLY if getattr(request, name))
    for name in PENALTIES:
        if request.output_ids and any_set(request.sampler, [name]):  # It would treat the earlier output as prompt.
            yield Unsupported(name, f"resuming a reply under {name}")
    if request.grammar and request.grammar.kind == "ebnf" and not _GBNF.search(request.grammar.text):
        yield Unsupported("ebnf", "the Lark grammar that this request's tools or format need")
    if request.grammar and request.output_ids:
        yield Unsupported("ebnf", "resuming a reply under a grammar")
    if request.ignore_eos and request.stop_token_ids:
        yield Unsupported("stop_token_ids", "stop_token_ids together with ignore_eos")
    if request.logprobs:
        top, prompt_start, token_ids = request.logprobs
        if token_ids:
            yield Unsupported("token_ids_logprob")
        if top > spec.max_top_logprobs:
            yield Unsupported("top_logprobs", f"top_logprobs above {spec.max_top_logprobs}")
        if prompt_start >= 0 and not (spec.prompt_logprobs and (spec.prompt_top_logprobs or not top)):
            yield Unsupported("echo", "a prompt's logprobs, which echo asks for")


def infer_stop_token(output: EngineOutput, request: EngineRequest) -> None:
    """A foreign engine may not say which token ended a reply. It is the last one, unless a grammar was completed."""
    if output.stop_unexplained and output.token_ids:
        last = output.token_ids[-1]
        if isinstance(request, GenerationRequest) and (not request.grammar or last in (request.stop_token_ids or ())):
            output.matched = last
