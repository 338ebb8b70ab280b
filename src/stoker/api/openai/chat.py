"""POST /v1/chat/completions"""

from typing import Any, ClassVar, Literal, TypedDict

from msgspec import Struct, structs

from stoker.api.body import BodyDecoder, CheckedLater, ModelBody, merge_alias, reject_unsupported, required, select
from stoker.api.dialect import GenerationRoute
from stoker.api.openai.handler import IGNORED, UNSUPPORTED, OpenAIBody, OpenAIHandler, finish_reason
from stoker.api.replies import logprob_object
from stoker.generation.frames import Choice, Delta, Frame, Logprob, ToolCallDelta
from stoker.generation.request.chat import ChatMessage, ChatOptions, check_chat
from stoker.generation.request.types import Chat, Effort


class Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None


class Reasoning(TypedDict, total=False):
    enabled: bool
    effort: Effort


class ChatPromptBody(ModelBody, ChatOptions, total=False):
    """The fields that shape a chat's prompt. `messages` is required unless the request continues a session."""

    messages: CheckedLater[list[ChatMessage]]
    thinking: bool | Thinking  # type: ignore[misc]
    enable_thinking: bool
    reasoning: Reasoning
    add_generation_prompt: CheckedLater[bool]


class ChatBody(OpenAIBody, ChatPromptBody):
    pass


def read_chat(body: ChatPromptBody, in_session: bool = False) -> Chat:
    options = select(body, ChatOptions.__annotations__)
    if isinstance(thinking := body.get("thinking"), Thinking):
        options["thinking"] = {"enabled": True, "disabled": False}.get(thinking.type)
    reasoning = body.get("reasoning", {})
    merge_alias(options, "thinking", body.get("enable_thinking"), "enable_thinking")
    merge_alias(options, "thinking", reasoning.get("enabled"), "reasoning.enabled")
    merge_alias(options, "reasoning_effort", reasoning.get("effort"), "reasoning.effort")

    if in_session and body.get("messages", []) == []:
        # check_chat needs a last message to check the options against.
        role = "assistant" if options.get("continue_final_message") else "user"
        chat = structs.replace(check_chat([{"role": role, "content": ""}], **options), messages=[])
    else:
        chat = check_chat(required(body, "messages"), **options)
    if not (chat.continues and body.get("add_generation_prompt") is False):  # vLLM's clients send this pair.
        reject_unsupported(body, {"add_generation_prompt": (True,)})
    return chat


class ChatHandler(OpenAIHandler):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    empty_choice: ClassVar = {"index": 0, "delta": {}, "logprobs": None, "finish_reason": None}
    _opened = False

    def _read_prompt(self, body: ChatBody, in_session: bool) -> Chat:
        if isinstance(thinking := body.get("thinking"), Thinking):
            body.setdefault("thinking_budget", thinking.budget_tokens)
        return read_chat(body, in_session)

    def _choice(self, choice: Choice) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": choice.text}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            message["content"] = choice.text or None
            message["tool_calls"] = [_call(call.id, call.name, call.raw_arguments) for call in choice.tool_calls]
        return {
            "message": message,
            "logprobs": _logprobs(choice.logprobs) if self._wants_logprobs else None,
            "finish_reason": finish_reason(choice.finish_reason),
        }

    def _chunk_choices(self, frame: Frame) -> list[dict[str, Any]]:
        chunks = []
        if not self._opened:
            self._opened = True
            count = self.request.sampling.get("n") or 1
            chunks = [_chunk(index, {"role": "assistant", "content": ""}) for index in range(count)]
        for delta in frame.choices:
            chunks += _chunks(delta)
        return chunks


def _chunks(delta: Delta) -> list[dict[str, Any]]:
    """Each chunk has one kind of content, because some clients read only one. Held-back text makes no chunk."""
    chunks = [_chunk(delta.index, {"reasoning_content": delta.reasoning})] if delta.reasoning else []
    if delta.text:
        chunks.append(_chunk(delta.index, {"content": delta.text}))
    for call in delta.tool_calls:
        chunks.append(_chunk(delta.index, {"tool_calls": [_call_delta(call)]}))
    if delta.logprobs or delta.finish_reason:
        chunks = chunks or [_chunk(delta.index, {})]
        chunks[-1]["logprobs"] = _logprobs(delta.logprobs) if delta.logprobs else None
        chunks[-1]["finish_reason"] = finish_reason(delta.finish_reason)
    return chunks


def _chunk(index: int, changes: dict[str, Any]) -> dict[str, Any]:
    return ChatHandler.empty_choice | {"index": index, "delta": changes}


def _call(call_id: str | None, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_delta(call: ToolCallDelta) -> dict[str, Any]:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    return {"index": call.index, **_call(call.id, call.name, call.arguments)}


def _logprobs(entries: list[Logprob]) -> dict[str, Any]:
    return {"content": list(map(logprob_object, entries))}


ROUTE = GenerationRoute("/v1/chat/completions", "Chat", BodyDecoder(ChatBody, UNSUPPORTED, IGNORED), ChatHandler)
