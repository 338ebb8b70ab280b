"""The fields and the reply format that chat and legacy completions share."""

import json
import time
import uuid
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, TypedDict

import msgspec

from stoker.api.body import Absent, Alias, CheckedLater, GenerationBody, reject_unsupported, select
from stoker.api.dialect import StreamingHandler
from stoker.api.models import Models
from stoker.api.peer_fields import PEER_FIELDS
from stoker.api.replies import data_event, error_body, extension_fields, fingerprint_field
from stoker.errors import RequestError, StokerError
from stoker.generation.frames import Choice, Delta, FinishReason, Frame, Reply, Usage
from stoker.generation.output.completion import Completion
from stoker.generation.request.constraints import JSON_OBJECT, Constraints, take_constraint
from stoker.generation.request.types import (
    Chat,
    Constraint,
    ExtraOutputs,
    Raw,
    Sampling,
    check_sampling,
    take_extra_outputs,
)
from stoker.json_limits import JsonBudget
from stoker.tasks.turns.new_turn import SessionRef, check_session, submit_in_session

DONE = b"data: [DONE]\n\n"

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

IGNORED = {
    "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention",
    "prompt_cache_options", "parallel_tool_calls", "prediction", "cache_prompt", "id_slot", "response_fields",
    "t_max_prompt_ms", "guided_decoding_backend",
}  # fmt: skip

UNSUPPORTED = PEER_FIELDS | {
    "suffix": ("",),
    "modalities": (["text"],),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("tools", "functions"), ([],)),
    **dict.fromkeys(("add_generation_prompt", "add_special_tokens"), (True,)),
    "echo": (False,),
    "structured_outputs.disable_any_whitespace": (False,),
    "structured_outputs.disable_additional_properties": (False,),
    **dict.fromkeys((
        "audio", "web_search_options", "moderation", "fim_mode", "input_embeds",
        "structured_outputs.structural_tag", "structured_outputs.whitespace_pattern",
    ), ()),
}  # fmt: skip


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class StructuredOutputs(TypedDict, total=False):
    json: dict[str, Any] | str
    json_object: bool
    regex: str
    choice: list[str]
    grammar: str


class OpenAIBody(GenerationBody, Sampling, Constraints, ExtraOutputs, total=False):
    stream_options: StreamOptions
    return_progress: bool
    session: SessionRef
    max_completion_tokens: Annotated[int, Alias("max_tokens")]
    max_output_tokens: Annotated[int, Alias("max_tokens")]
    n_predict: Annotated[int, Alias("max_tokens"), Absent((-1,))]
    min_new_tokens: Annotated[int, Alias("min_tokens")]
    repeat_penalty: Annotated[float, Alias("repetition_penalty")]
    thinking_token_budget: Annotated[int, Alias("thinking_budget")]
    thinking_budget_tokens: Annotated[int, Alias("thinking_budget")]
    sampling_seed: Annotated[int, Alias("seed")]
    best_of: CheckedLater[int]  # Only 1 and the value of `n` are supported.
    json_schema: dict[str, Any] | str  # type: ignore[misc]
    grammar: Annotated[str, Absent(("",))]  # type: ignore[misc]
    guided_json: dict[str, Any] | str
    guided_regex: str
    guided_choice: list[str]
    guided_grammar: str
    ebnf: str
    structured_outputs: StructuredOutputs


class OpenAIHandler(StreamingHandler):
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    empty_choice: ClassVar[dict[str, Any]]

    def _read(self, body: OpenAIBody) -> None:
        self._options = body.get("stream_options", StreamOptions())
        self._session = check_session(body["session"]) if "session" in body else None
        self._names_turn = self._session is not None
        prompt = self._read_prompt(body, in_session=self._session is not None)
        sampling = check_sampling(select(body, Sampling.__annotations__))
        constraint = _read_constraint(body)
        extras = take_extra_outputs(dict(body))
        progress = self.stream and body.get("return_progress", False)
        self.request = self.scheduling.request(
            prompt, sampling, constraint=constraint, extra_outputs=extras, return_progress=progress
        )
        reject_unsupported(body, {"best_of": (1, sampling.get("n"))})
        self._wants_logprobs = sampling.get("logprobs")
        self._id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._created = int(time.time())

    @abstractmethod
    def _read_prompt(self, body: Any, in_session: bool) -> Chat | Raw:
        """May also set `Sampling` fields in `body`."""

    @abstractmethod
    def _choice(self, choice: Choice) -> dict[str, Any]: ...

    @abstractmethod
    def _chunk_choices(self, frame: Frame) -> list[dict[str, Any]]:
        """Returns one choice object for each chunk to send."""

    def submit(self, models: Models) -> Completion:
        pipeline = models.find(self.model)
        if self._session:
            return submit_in_session(pipeline, self.store, self.request, self._session)
        return pipeline.submit(self.request)

    def ping_event(self, model: str) -> bytes:
        """Sends a real chunk, because SDKs drop SSE comments before they can reset a caller's idle timer."""
        return data_event(self._envelope(self.chunk_object, model, [self.empty_choice]))

    def reply(self, reply: Reply) -> bytes:
        choices = [{"index": index, **self._choice(one), **_extras(one)} for index, one in enumerate(reply.choices)]
        envelope = self._envelope(self.reply_object, reply.model, choices)
        return msgspec.json.encode(envelope | {"usage": _usage(reply.usage)} | extension_fields(reply))

    def events(self, model: str, frame: Frame) -> bytes:
        choices = self._chunk_choices(frame)
        if self.request.extra_outputs:
            extras = {delta.index: _extras(delta) for delta in frame.choices}
            choices = [one | extras[one["index"]] if one["finish_reason"] else one for one in choices]
        chunks = [self._envelope(self.chunk_object, model, [choice]) for choice in choices]
        if progress := frame.prompt_progress:
            empty = self._envelope(self.chunk_object, model, [self.empty_choice])
            chunks.insert(0, empty | {"prompt_progress": progress})
        if self._names_turn and chunks:  # A client whose stream is cut can then find what was stored.
            self._names_turn = False
            chunks[0]["session"] = frame.session
        if self._options.continuous_usage_stats or self._options.include_usage:
            for chunk in chunks:
                chunk["usage"] = _usage(frame.usage) if self._options.continuous_usage_stats else None
        if frame.last:
            if self._options.include_usage:
                chunks.append(self._envelope(self.chunk_object, model, []) | {"usage": _usage(frame.usage)})
            chunks[-1] |= extension_fields(frame)
        fingerprint = fingerprint_field(frame)
        return b"".join([data_event(chunk | fingerprint) for chunk in chunks]) + (DONE if frame.last else b"")

    def error_event(self, error: StokerError) -> bytes:
        return data_event(msgspec.Raw(error_body(error))) + DONE

    def _envelope(self, kind: str, model: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {"id": self._id, "object": kind, "created": self._created, "model": model, "choices": choices}


def _read_constraint(body: OpenAIBody) -> Constraint | None:
    fields: dict[str, Any] = dict(body)
    fields |= {f"structured_outputs.{key}": value for key, value in body.get("structured_outputs", {}).items()}
    if fields.pop("structured_outputs.json_object", False):
        fields["structured_outputs.json_object"] = JSON_OBJECT
    for name in ("json_schema", "guided_json", "structured_outputs.json"):
        if isinstance(fields.get(name), str):  # vLLM and SGLang also accept a schema as text.
            JsonBudget().spend(fields[name], name)
            try:
                fields[name] = json.loads(fields[name])
            except (ValueError, RecursionError) as error:
                raise RequestError(f"Invalid {name}: it is not JSON: {error}", param=name) from None
    return take_constraint(fields, _CONSTRAINT_ALIASES)


def finish_reason(reason: FinishReason | None) -> str | None:
    """Typed clients reject a reason that OpenAI lacks, and `length` at least says that the reply is incomplete."""
    return "length" if reason == "aborted" else reason


def _extras(choice: Choice | Delta) -> dict[str, Any]:
    extras = {"token_ids_logprobs": choice.token_ids_logprobs, "hidden_states": choice.hidden_states}
    return {name: value for name, value in extras.items() if value}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
