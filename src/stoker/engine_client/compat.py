"""What an engine can be asked, going by its registration, and how to speak to one that is not Stoker's."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from stoker.wire.handshake import Registration
from stoker.wire.messages import GenerateRequest
from stoker.wire.rows import Row

_GBNF = re.compile(r"^\s*root\s*::=", re.MULTILINE)
_ONLY_OURS = (
    "token_ids_logprob", "return_hidden_states", "input_embeds", "custom_logit_processor", "multimodal_inputs",
    "session_params",
)  # fmt: skip
# Requests have these classes without asking for one.
_USUAL_PRIORITIES = ("agent", "completion")
_PENALTIES = {"frequency_penalty": 0.0, "presence_penalty": 0.0, "repetition_penalty": 1.0}


class Unsupported(NamedTuple):
    param: str
    what: str = ""  # where that says more than the name


_EXTRAS = {
    "reasoning": Unsupported("thinking_budget"),
    "start_by": Unsupported("fim_deadline_ms"),
    "pool": Unsupported("input", "embeddings and reranking"),
}


def lack(request: GenerateRequest, registration: Registration) -> Unsupported | None:
    """The first thing that this engine would ignore or get wrong. Ours refuse for themselves."""
    return None if registration.stoker else next(_lacks(request, registration), None)


def _lacks(request: GenerateRequest, registration: Registration) -> Iterator[Unsupported]:
    params, capabilities = request.sampling_params, registration.capabilities or None
    extras = {name: value for name, value in (params.custom_params or {}).items() if value}
    if extras.get("priority") in _USUAL_PRIORITIES:
        del extras["priority"]
    resumed = extras.pop("resumed", 0)
    if params.thinking_budget is not None:
        yield Unsupported("thinking_budget")
    yield from (_EXTRAS.get(name, Unsupported(name)) for name in extras)
    yield from (Unsupported(name) for name in _ONLY_OURS if getattr(request, name))
    if params.ebnf and not _GBNF.search(params.ebnf):
        yield Unsupported("ebnf", "the Lark grammar that this request's tools or format need")
    if params.ignore_eos and params.stop_token_ids:
        yield Unsupported("stop_token_ids", "stop_token_ids together with ignore_eos")
    if request.return_logprob:
        columns = capabilities.output_columns if capabilities else []
        most = capabilities.max_top_logprobs if capabilities and "output_top_logprobs_val" in columns else 0
        if request.top_logprobs_num > most:
            yield Unsupported("top_logprobs", f"top_logprobs above {most}")
        needed = {"input_token_logprobs_val", *["input_top_logprobs_val"] * bool(request.top_logprobs_num)}
        if request.logprob_start_len >= 0 and not needed.issubset(columns):
            yield Unsupported("echo", "a prompt's logprobs, which echo asks for")
    if resumed:  # to such an engine, earlier output is just more prompt
        for name, neutral in _PENALTIES.items():
            if getattr(params, name) != neutral:
                yield Unsupported(name, f"going on with a reply under {name}")
        if _has_grammar(request):
            yield Unsupported("ebnf", "going on with a reply under a grammar")


def translate(request: GenerateRequest) -> GenerateRequest:
    """For an engine that reads no `custom_params`, and lacks nothing else."""
    params = request.sampling_params
    resumed = (params.custom_params or {}).get("resumed", 0)
    params = replace(
        params,
        custom_params=None,
        max_new_tokens=None if params.max_new_tokens is None else max(0, params.max_new_tokens - resumed),
        min_new_tokens=max(0, params.min_new_tokens - resumed),
    )
    return replace(request, sampling_params=params)


def fill_in(row: Row, request: GenerateRequest) -> None:
    """Gives another engine's final row what ours would have said."""
    if row.finish_reason == "error":  # smg's engines say so
        row.finish_reason = "abort"
    elif row.finish_reason == "stop" and row.token_ids and not row.finish_details:
        last = row.token_ids[-1]
        if not _has_grammar(request) or last in (request.sampling_params.stop_token_ids or ()):
            row.finish_details = {"type": "stop", "matched": last}


def _has_grammar(request: GenerateRequest) -> bool:
    params = request.sampling_params
    return any((params.json_schema, params.regex, params.ebnf, params.structural_tag))
