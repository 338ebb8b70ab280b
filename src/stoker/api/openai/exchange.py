"""What chat and legacy completions have in common: most fields, the envelope, usage and the end of a stream."""

import json
import time
import uuid
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec

from stoker.api.dialect import Models, StreamableExchange, dismiss_rest, inline, stoker_object, take
from stoker.api.openai.errors import error_body
from stoker.checks import checked
from stoker.errors import RequestError, StokerError
from stoker.generation.frames import Choice, Delta, FinishReason, Frame, Reply, Usage
from stoker.generation.output.completion import Completion
from stoker.generation.request.constraints import JSON_OBJECT, take_constraint
from stoker.generation.request.types import (
    Chat,
    Constraint,
    Raw,
    Sampling,
    SchedulingOptions,
    check_sampling,
    take_extra_outputs,
)
from stoker.tasks.turns.new_turn import check_session, submit_in_session

_DONE = b"data: [DONE]\n\n"
_encode = msgspec.json.Encoder().encode

_ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
    "thinking_token_budget": "thinking_budget",
}

_CONSTRAINT_ALIASES = {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "ebnf": "grammar",
    "structured_outputs.json": "json_schema",
    "structured_outputs.regex": "regex",
    "structured_outputs.choice": "choice",
    "structured_outputs.grammar": "grammar",
    "structured_outputs.json_object": "json_schema",
}

# These ask nothing of the reply.
_HINTS = {
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention",
    "prompt_cache_options", "parallel_tool_calls", "prediction", "reasoning_effort", "verbosity", "cache_prompt",
    "id_slot", "samplers", "response_fields", "t_max_prompt_ms", "guided_decoding_backend",
}  # fmt: skip

# Fields that cannot be honoured unless the route has taken them, each with the values at which it asks for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "suffix": ("",),
    "echo": (False,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "modalities": (["text"],),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "bad_words": ([],),
    "add_special_tokens": (True,),
    "typical_p": (1,),
    "documents": ([],),
    "lora": ([],),
    **dict.fromkeys(("mirostat", "xtc_probability", "dry_multiplier", "dynatemp_range"), (0,)),
    **dict.fromkeys((
        "grammar_lazy", "structured_outputs.disable_any_whitespace", "structured_outputs.disable_additional_properties",
    ), (False,)),
    **dict.fromkeys((
        "audio", "web_search_options", "moderation", "fim_mode", "chat_template", "allowed_token_ids",
        "prompt_logprobs", "truncate_prompt_tokens", "structural_tag", "guided_whitespace_pattern",
        "structured_outputs.structural_tag", "structured_outputs.whitespace_pattern", "input_embeds", "prompt_embeds",
    ), ()),
}  # fmt: skip


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIExchange(StreamableExchange):
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, fields: dict[str, Any], scheduling: SchedulingOptions) -> None:
        self._scheduling = scheduling
        self.model: str | None = take(fields, "model", str)
        self.stream = bool(take(fields, "stream", bool))
        self._options: _StreamOptions = take(fields, "stream_options", _StreamOptions) or _StreamOptions()
        if fields.get("n_predict") == -1:  # llama.cpp's "no limit"
            del fields["n_predict"]
        resolve_aliases(fields, _ALIASES, Sampling.__annotations__)
        self._session = check_session(fields.pop("session")) if "session" in fields else None
        prompt = self._take_prompt(fields, in_session=self._session is not None)
        sampling = check_sampling({name: fields.pop(name) for name in Sampling.__annotations__ if name in fields})
        self.request = scheduling.request(
            prompt, sampling, constraint=_take_constraint(fields), extra_outputs=take_extra_outputs(fields)
        )
        self._wants_logprobs = bool(sampling.get("logprobs"))

        if fields.get("best_of") == sampling.get("n", 1):
            del fields["best_of"]
        dismiss_rest(fields, _UNSUPPORTED, _HINTS)
        self._id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._created = int(time.time())

    @abstractmethod
    def _take_prompt(self, fields: dict[str, Any], in_session: bool) -> Chat | Raw:
        """Remove this route's own fields, and restate its sampling fields in the library's terms."""

    @abstractmethod
    def _choice(self, choice: Choice) -> dict[str, Any]: ...

    @abstractmethod
    def _chunk_choices(self, frame: Frame) -> list[dict[str, Any]]:
        """One for each chunk to send."""

    @abstractmethod
    def _empty_choice(self) -> dict[str, Any]: ...

    def submit(self, models: Models) -> Completion:
        pipeline = models.find(self.model)
        if self._session:
            return submit_in_session(pipeline, self.request, self._session)
        return pipeline.submit(self.request)

    def keep_alive(self, model: str) -> bytes:
        """SDKs drop comments before their callers' idle timers see them, so this is a real chunk."""
        return b"data: %b\n\n" % _encode(self._envelope(self.chunk_object, model, [self._empty_choice()]))

    def reply(self, reply: Reply) -> bytes:
        choices = [{"index": index, **self._choice(one), **_tables(one)} for index, one in enumerate(reply.choices)]
        envelope = self._envelope(self.reply_object, reply.model, choices)
        return _encode(envelope | {"usage": _usage(reply.usage), "stoker": stoker_object(reply)})

    def events(self, model: str, frame: Frame) -> bytes:
        choices = self._chunk_choices(frame)
        if self.request.extra_outputs:
            tables = {delta.index: _tables(delta) for delta in frame.choices}
            choices = [one | tables[one["index"]] if one["finish_reason"] else one for one in choices]
        chunks = [self._envelope(self.chunk_object, model, [choice]) for choice in choices]
        if self._options.continuous_usage_stats or self._options.include_usage:
            for chunk in chunks:
                chunk["usage"] = _usage(frame.usage) if self._options.continuous_usage_stats else None
        if frame.last:
            if self._options.include_usage:
                chunks.append(self._envelope(self.chunk_object, model, []) | {"usage": _usage(frame.usage)})
            chunks[-1]["stoker"] = stoker_object(frame)
        return b"".join(b"data: %b\n\n" % _encode(chunk) for chunk in chunks) + (_DONE if frame.last else b"")

    def error_event(self, error: StokerError) -> bytes:
        return b"data: %b\n\n%b" % (error_body(error), _DONE)

    def _envelope(self, kind: str, model: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {"id": self._id, "object": kind, "created": self._created, "model": model, "choices": choices}


def resolve_aliases(fields: dict[str, Any], aliases: Mapping[str, str], schemas: Mapping[str, Any]) -> None:
    for alias, name in aliases.items():
        if alias in fields:
            value = checked(fields.pop(alias), schemas[name], alias)
            if fields.setdefault(name, value) != value:
                raise RequestError(f"{alias} contradicts {name}", param=alias)


def _take_constraint(fields: dict[str, Any]) -> Constraint | None:
    inline(fields, "structured_outputs")
    if take(fields, "structured_outputs.json_object", bool):
        fields["structured_outputs.json_object"] = JSON_OBJECT
    if fields.get("grammar") == "":  # llama.cpp's "none"
        del fields["grammar"]
    for name in ("json_schema", "guided_json", "structured_outputs.json"):
        if isinstance(fields.get(name), str):  # vLLM and SGLang also take a schema as text
            try:
                fields[name] = json.loads(fields[name])
            except (ValueError, RecursionError) as error:
                raise RequestError(f"Invalid {name}: it is not JSON: {error}", param=name) from None
    return take_constraint(fields, _CONSTRAINT_ALIASES)


def finish_reason(reason: FinishReason | None) -> str | None:
    """Typed clients reject a reason that OpenAI lacks; `length` at least says that the reply was cut."""
    return "length" if reason == "aborted" else reason


def _tables(choice: Choice | Delta) -> dict[str, Any]:
    tables = {"token_ids_logprobs": choice.token_ids_logprobs, "hidden_states": choice.hidden_states}
    return {name: rows for name, rows in tables.items() if rows}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
