"""POST /api/chat and /api/generate, which reply with lines of JSON."""

import json
import time
from abc import abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import product
from typing import Annotated, Any, Literal, Required, TypedDict

import msgspec

from stoker.api.body import Absent, BodyDecoder, CheckedLater, GenerationBody, KeepAliveBody, select
from stoker.api.dialect import GenerationRoute, Models, StreamingHandler
from stoker.api.keep_alive import parse_keep_alive
from stoker.api.ollama.context import prompt_with_context
from stoker.api.peer_fields import PEER_FIELDS
from stoker.api.replies import (
    call_arguments,
    error_message,
    logprob_object,
    rename_fields,
    stoker_object,
    warnings_field,
)
from stoker.checks import unsupported
from stoker.errors import RequestError, StokerError
from stoker.generation.frames import Choice, Delta, Frame, Reply, ToolCall, aggregate
from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.chat import ChatOptions, check_chat
from stoker.generation.request.constraints import JSON_OBJECT
from stoker.generation.request.types import Chat, Constraint, Count, Effort, Raw, Request, Sampling, check_sampling
from stoker.images.input import Base64, ImageInput, Parts, join_parts
from stoker.protocol.sampling import SAMPLER_FIELDS, SamplerFields
from stoker.request_warnings import warn, warn_unread_keys
from stoker.tasks.infill import Infill

_CONFLICTS = [
    ("system", "raw"),
    ("suffix", "raw"),
    ("system", "suffix"),
    *product(("images", "context"), ("raw", "suffix")),
]
# These configure model loading, permit shifting the context, or tune an unsupported sampler.
_IGNORED = {"shift"} | {
    f"options.{name}"
    for name in (
        "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram", "f16_kv",
        "use_mmap", "use_mlock", "logits_all", "vocab_only", "embedding_only", "draft_num_predict", "mirostat_tau",
        "mirostat_eta",
    )
}  # fmt: skip
_UNSUPPORTED: dict[str, Any] = {
    **PEER_FIELDS,
    **{f"options.{name}": off for name, off in PEER_FIELDS.items()},
    "images": ([],),  # In a chat, they belong in the messages.
    "context": ([],),
    "template": ("",),
    "session": (),
    "tool_choice": ("auto",),
    "_debug_render_only": (False,),
    "options.penalize_newline": (True,),
    **dict.fromkeys(("width", "height", "steps"), (0,)),
}
_EMPTY = Delta(index=0)


class OllamaOptions(SamplerFields[None], total=False):
    num_predict: Annotated[Count, Absent((-1, -2))]
    seed: Annotated[int, Absent((-1,))]
    stop: str | list[str]
    repeat_penalty: CheckedLater[float]
    repeat_last_n: int
    num_ctx: CheckedLater[int]


class OllamaBody(GenerationBody, KeepAliveBody, total=False):
    options: OllamaOptions
    format: Literal["", "json"] | dict[str, Any]
    think: bool | Effort
    truncate: bool
    logprobs: bool
    top_logprobs: Count


class OllamaMessage(TypedDict, total=False):
    role: Required[str]
    content: str
    thinking: str
    images: list[str]
    tool_calls: list[dict[str, Any]]
    tool_name: str
    tool_call_id: str


class OllamaChatBody(OllamaBody, total=False):
    messages: list[OllamaMessage]
    tools: CheckedLater[list[dict[str, Any]]]


class OllamaGenerateBody(OllamaBody, total=False):
    prompt: str
    suffix: str
    system: str
    raw: bool
    images: list[str]
    context: list[int]


def error_body(error: StokerError, _status: int = 500) -> bytes:
    return json.dumps({"error": error_message(error)}).encode()


def model_name(name: str | None) -> str | None:
    """Strips Ollama's default tag, which clients add to a name that has no tag."""
    return name and name.removesuffix(":latest")


class OllamaHandler(StreamingHandler):
    """A request without a prompt only loads or unloads the model."""

    stream_type = "application/x-ndjson"

    def _read_common(self, body: OllamaBody, prompt: Chat | Raw | None) -> None:
        self._began = self._loaded = time.monotonic_ns()
        self._first_token: int | None = None
        self._frames: list[Frame] = []
        self.model = model_name(self.model)
        self.stream = body.get("stream", True)
        self._keep_alive = parse_keep_alive(body.get("keep_alive"))
        self._num_ctx = body.get("options", {}).get("num_ctx")
        sampling = _read_sampling(body)
        schema = JSON_OBJECT if body.get("format") == "json" else body.get("format", "")
        constraint = None if schema == "" else Constraint("json_schema", schema, "format")
        self.request = self.scheduling.request(prompt, sampling, constraint=constraint) if prompt else None

    @abstractmethod
    def _output(self, text: str, reasoning: str, calls: Sequence[Any]) -> dict[str, Any]: ...

    def submit(self, models: Models) -> Completion | bytes:
        self._loaded = time.monotonic_ns()  # This runs again after a load.
        models.keep_alive = self._keep_alive
        if self.request:
            with rename_fields({"max_tokens": "options.num_predict"}):
                return self._generate(models, self.request)
        if self._keep_alive == 0:
            return self._line(models.unload(self.model).name, done=True, done_reason="unload", **warnings_field())
        return self._line(models.load(self.model).name, done=True, done_reason="load", **warnings_field())

    @abstractmethod
    def _generate(self, models: Models, request: Request) -> Completion: ...

    def _find(self, models: Models) -> Pipeline:
        pipeline = models.find(self.model)
        if isinstance(self._num_ctx, int) and self._num_ctx > pipeline.context:
            message = f"options.num_ctx was lowered to the server's context of {pipeline.context} tokens"
            warn("lowered_value", "options.num_ctx", message)
        return pipeline

    def observe(self, frame: Frame) -> None:
        if self._first_token is None and frame.choices:
            self._first_token = time.monotonic_ns()

    def reply(self, reply: Reply) -> bytes:
        choice = reply.choices[0]
        return self._line(reply.model, choice, _calls(choice), **self._ending(reply))

    def events(self, model: str, frame: Frame) -> bytes:
        self._frames.append(frame)
        lines = [self._line(model, delta) for delta in frame.choices if delta.text or delta.reasoning or delta.logprobs]
        if frame.last:
            reply = aggregate(model, self._frames)
            if calls := _calls(reply.choices[0]):  # Arguments are JSON objects, so they cannot be streamed.
                lines.append(self._line(model, calls=calls))
            lines.append(self._line(model, **self._ending(reply)))
        return b"".join(lines)

    def ping_event(self, model: str) -> bytes:
        """Sends a line with empty content, because clients would try to parse a blank line."""
        return self._line(model)

    def error_event(self, error: StokerError) -> bytes:
        return error_body(error) + b"\n"

    def _line(self, model: str, choice: Choice | Delta = _EMPTY, calls: Sequence[Any] = (), **ending: Any) -> bytes:
        line = {"model": model, "created_at": datetime.now(UTC), **self._output(choice.text, choice.reasoning, calls)}
        if choice.logprobs:
            line["logprobs"] = list(map(logprob_object, choice.logprobs))
        return msgspec.json.encode(line | {"done": False} | ending) + b"\n"

    def _ending(self, reply: Reply) -> dict[str, Any]:
        now = time.monotonic_ns()
        first_token = self._first_token or now
        return {
            "done": True,
            "done_reason": "stop" if reply.finish_reason in ("stop", "tool_calls") else "length",
            "total_duration": now - self._began,
            "load_duration": self._loaded - self._began,
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_cached_count": reply.usage.cached_tokens,
            "prompt_eval_duration": first_token - self._loaded,
            "eval_count": reply.usage.completion_tokens,
            "eval_duration": max(now - first_token, 1),  # Clients divide by it.
            "stoker": stoker_object(reply),
        }


class ChatHandler(OllamaHandler):
    def _read(self, body: OllamaChatBody) -> None:
        self._read_common(body, _read_chat(body))

    def _generate(self, models: Models, request: Request) -> Completion:
        return self._find(models).submit(request)

    def _output(self, text: str, reasoning: str, calls: Sequence[Any]) -> dict[str, Any]:
        extras = {key: value for key, value in (("thinking", reasoning), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": text, **extras}}


class GenerateHandler(OllamaHandler):
    def _read(self, body: OllamaGenerateBody) -> None:
        self._read_common(body, _read_prompt(body))
        self._prompt = body.get("prompt", "")
        self._suffix = body.get("suffix")
        self._context = body.get("context", [])
        self._truncate = body.get("truncate")
        self._prompt_ids: list[int] | None = None  # A raw prompt or a suffix gets no context back, as in Ollama.

    def _generate(self, models: Models, request: Request) -> Completion:
        if self._suffix:
            infill = Infill(self._prompt, self._suffix, constraint=request.constraint)
            return models.infill(self.model, infill, request.sampling, self.scheduling)
        pipeline = self._find(models)
        with rename_fields({"messages": "prompt"}):
            prompt = prompt_with_context(pipeline.input_processor, request, self._context, self._truncate)
            self._prompt_ids = prompt.ids if isinstance(request.prompt, Chat) else None
            return pipeline.submit(request, prompts=[prompt])

    def _ending(self, reply: Reply) -> dict[str, Any]:
        return super()._ending(reply) | ({"context": self._prompt_ids + reply.token_ids} if self._prompt_ids else {})

    def _output(self, text: str, reasoning: str, calls: Sequence[Any]) -> dict[str, Any]:
        return {"response": text, "thinking": reasoning} if reasoning else {"response": text}


def _read_chat(body: OllamaChatBody) -> Chat | None:
    for message in body.get("messages", []):
        warn_unread_keys(message, OllamaMessage.__annotations__, "messages")
    turns = [
        {
            "role": message["role"].lower(),
            "content": _with_images(message.get("content", ""), message.get("images"), f"messages[{index}].images"),
            "reasoning_content": message.get("thinking"),
            "tool_calls": message.get("tool_calls"),
            "name": message.get("tool_name"),
            "tool_call_id": message.get("tool_call_id"),
        }
        for index, message in enumerate(body.get("messages", []))
    ]
    if not turns:
        return None
    continues = turns[-1]["role"] == "assistant" and not turns[-1]["tool_calls"]
    return check_chat(turns, **_chat_options(body) | {"tools": body.get("tools"), "continue_final_message": continues})


def _read_prompt(body: OllamaGenerateBody) -> Chat | Raw | None:
    for name, other in _CONFLICTS:
        if body.get(name) and body.get(other):
            raise RequestError(f"{name} cannot be combined with {other}", param=name)
    prompt = body.get("prompt", "")
    if not (prompt or body.get("suffix") or body.get("images")):
        return None
    if body.get("raw") or body.get("suffix"):
        return Raw([prompt])
    contents = {"system": body.get("system"), "user": _with_images(prompt, body.get("images"), "images")}
    return check_chat([{"role": role, "content": one} for role, one in contents.items() if one], **_chat_options(body))


def _read_sampling(body: OllamaBody) -> Sampling:
    options = body.get("options", {})
    given = select(options, [*SAMPLER_FIELDS, "seed", "stop"]) | select(body, ("logprobs", "top_logprobs"))
    given["max_tokens"] = options.get("num_predict")
    given["repetition_penalty"] = options.get("repeat_penalty", given.get("repetition_penalty"))
    window = options.get("repeat_last_n", -1)
    if window == 0:
        given["repetition_penalty"] = 1
    elif window != -1 and given["repetition_penalty"] not in (None, 1):
        raise unsupported("options.repeat_last_n", "A repeat_penalty over part of the context (options.repeat_last_n)")
    with rename_fields({"stop": "options.stop", "repetition_penalty": "options.repeat_penalty"}):
        return check_sampling(given)


def _chat_options(body: OllamaBody) -> ChatOptions:
    options = ChatOptions()
    if "truncate" in body:
        options["truncation"] = "auto" if body["truncate"] else "disabled"
    think = body.get("think")
    if isinstance(think, bool | None):
        return options | {"thinking": think}
    return options | {"thinking": think != "none", "reasoning_effort": think}


def _with_images(text: str, images: list[str] | None, name: str) -> str | Parts:
    """Puts the images before the text. Each is a URL or base64, which never contains a colon."""
    sources = (image if ":" in image[:8] else Base64(image) for image in images or ())
    return join_parts([*(ImageInput(source, f"{name}[{index}]") for index, source in enumerate(sources)), text])


def _calls(choice: Choice) -> list[dict[str, Any]]:
    """Leaves out an unfinished call, because any `arguments` object would make it look complete."""
    calls = choice.tool_calls
    if calls and calls[-1].arguments is None and choice.finish_reason in ("length", "aborted"):
        calls = calls[:-1]
    return [{"id": call.id, "function": _function(index, call)} for index, call in enumerate(calls)]


def _function(index: int, call: ToolCall) -> dict[str, Any]:
    raw = {"raw_arguments": call.raw_arguments} if call.arguments is None else {}
    return {"index": index, "name": call.name, "arguments": call_arguments(call), **raw}


_GENERATE = BodyDecoder(OllamaGenerateBody, _UNSUPPORTED, _IGNORED)
ROUTES = [
    GenerationRoute("/api/chat", "Chat (Ollama)", BodyDecoder(OllamaChatBody, _UNSUPPORTED, _IGNORED), ChatHandler),
    GenerationRoute("/api/generate", "Answer a prompt (Ollama)", _GENERATE, GenerateHandler),
]
