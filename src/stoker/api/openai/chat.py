"""POST /v1/chat/completions"""

from typing import Any, Literal

from msgspec import Struct, structs

from stoker.api.dialect import inline, required, take
from stoker.api.logprobs import logprob_object
from stoker.api.openai.exchange import OpenAIExchange, finish_reason, resolve_aliases
from stoker.generation.frames import Choice, Delta, Frame, Logprob, ToolCallDelta
from stoker.generation.request.chat import ChatOptions, check_chat
from stoker.generation.request.types import Chat

_ALIASES = {"enable_thinking": "thinking", "reasoning.enabled": "thinking", "reasoning.effort": "reasoning_effort"}


class _Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None


def take_chat(fields: dict[str, Any], in_session: bool = False) -> Chat:
    """Remove the conversation and what shapes its prompt. A session may go on without new messages."""
    thinking = take(fields, "thinking", bool | _Thinking)
    if isinstance(thinking, _Thinking):
        if thinking.budget_tokens is not None:
            fields.setdefault("thinking_budget", thinking.budget_tokens)
        thinking = {"enabled": True, "disabled": False}.get(thinking.type)
    if thinking is not None:
        fields["thinking"] = thinking
    inline(fields, "reasoning")
    resolve_aliases(fields, _ALIASES, ChatOptions.__annotations__)
    options = {name: fields.pop(name, None) for name in ChatOptions.__annotations__}
    if in_session and fields.setdefault("messages", []) == []:
        del fields["messages"]
        role = "assistant" if options["continue_final_message"] else "user"
        chat = structs.replace(check_chat([{"role": role, "content": ""}], **options), messages=[])
    else:
        chat = check_chat(required(fields, "messages"), **options)
    if chat.continues and fields.get("add_generation_prompt") is False:  # vLLM's clients send the pair
        del fields["add_generation_prompt"]
    return chat


class ChatExchange(OpenAIExchange):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _opened = False

    def _take_prompt(self, fields: dict[str, Any], in_session: bool) -> Chat:
        return take_chat(fields, in_session)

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
        openings = range(0 if self._opened else self.request.sampling.get("n") or 1)
        self._opened = True
        chunks = [_chunk(index, {"role": "assistant", "content": ""}) for index in openings]
        return chunks + [chunk for delta in frame.choices for chunk in _chunks(delta)]

    def _empty_choice(self) -> dict[str, Any]:
        return _chunk(0, {})


def _chunks(delta: Delta) -> list[dict[str, Any]]:
    """One kind of news in each, since some clients read only one. A token whose text is held back makes none."""
    news: list[dict[str, Any]] = [{"reasoning_content": delta.reasoning}] if delta.reasoning else []
    news += [{"content": delta.text}] if delta.text else []
    news += [{"tool_calls": [_call_delta(call)]} for call in delta.tool_calls]
    chunks = [_chunk(delta.index, item) for item in news]
    if delta.logprobs or delta.finish_reason:
        chunks = chunks or [_chunk(delta.index, {})]
        chunks[-1]["logprobs"] = _logprobs(delta.logprobs) if delta.logprobs else None
        chunks[-1]["finish_reason"] = finish_reason(delta.finish_reason)
    return chunks


def _chunk(index: int, news: dict[str, Any]) -> dict[str, Any]:
    return {"index": index, "delta": news, "logprobs": None, "finish_reason": None}


def _call(call_id: str | None, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_delta(call: ToolCallDelta) -> dict[str, Any]:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    return {"index": call.index, **_call(call.id, call.name, call.arguments)}


def _logprobs(entries: list[Logprob]) -> dict[str, Any]:
    return {"content": list(map(logprob_object, entries))}
