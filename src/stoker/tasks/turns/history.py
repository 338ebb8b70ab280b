"""Stored turns as a conversation and as requests again, and replies as messages to store."""

from collections.abc import Mapping
from typing import Any

import msgspec

from stoker.generation.frames import Choice, Frame, Usage, aggregate
from stoker.generation.input.processor import InputProcessor, Prompt
from stoker.generation.output.processor import OutputProcessor
from stoker.generation.request.chat import check_chat
from stoker.generation.request.types import Chat, Constraint, Raw, Request, check_sampling
from stoker.protocol.output import EngineOutput
from stoker.protocol.request import DEFAULT_PRIORITY
from stoker.sessions.records import Content, Message, Turn, tokens_of
from stoker.tasks.turns.images import kept_images, revived

_NO_USAGE = Usage(prompt_tokens=0, cached_tokens=0, completion_tokens=0)


def conversation(earlier: list[Turn], last: Content) -> list[Message]:
    """The messages that `last` answers."""
    asked: list[tuple[Content, Message]] = []
    for content in [*(turn.content for turn in earlier), last]:
        if content.resumes:
            asked[-1] = asked[-1][0], content.reply
            continue
        if content.parent_reply is not None:
            asked[-1] = asked[-1][0], content.parent_reply
        asked.append((content, content.reply))
    messages = [{"role": "system", "content": last.instructions}] if last.instructions else []
    for content, reply in asked[:-1]:
        messages += content.messages
        messages.append(_joined(messages.pop(), reply) if (content.chat or {}).get("continues") else reply)
    return list(map(revived, messages + asked[-1][0].messages))


def _joined(start: Message, rest: Message) -> Message:
    growing = ("content", "reasoning_content", "tool_calls")
    return start | rest | {key: start[key] + rest[key] for key in growing if key in start and key in rest}


def restore(input_processor: InputProcessor, path: list[Turn], length: int) -> tuple[Request, Prompt]:
    """The request that made the path's last turn, with its reply resumed after `length` tokens in all."""
    content, tokens = path[-1].content, tokens_of(path)
    ids = tokens[: content.prompt_tokens]
    source: Chat | Raw = Raw([ids])
    if content.chat is not None:
        source = msgspec.convert(content.chat | {"messages": conversation(path[:-1], content)}, Chat)
    request = Request(
        prompt=source,
        sampling=check_sampling(content.sampling),
        priority=DEFAULT_PRIORITY,
        cache_salt=content.cache_salt,
        constraint=msgspec.convert(content.constraint, Constraint | None),
    )
    (prompt,) = input_processor.prompts(request, lambda _marked: ids)
    if content.chat is None:
        prompt = prompt._replace(images=kept_images(input_processor, path, len(ids)))
    return request, prompt._replace(resumed=tuple(tokens[len(ids) : length]))


def reread(input_processor: InputProcessor, request: Request, prompt: Prompt, more: Choice | None = None) -> Choice:
    """The resumed tokens, and `more`, as one reply. Joining texts would not do: a cut can fall inside a character."""
    ended = more is not None and more.finish_reason in ("stop", "tool_calls")
    output = EngineOutput(
        rid="",
        token_ids=[*prompt.resumed, *(more.token_ids if more else ())],
        finish_reason="stop" if ended else "length",
        matched=more.stopped_by if more and isinstance(more.stopped_by, int) else None,
    )
    deltas = OutputProcessor(0, request, prompt._replace(resumed=()), input_processor.tokenizer).feed(output)
    return aggregate("", [Frame(choices=deltas, usage=_NO_USAGE)]).choices[0]


def call_ids(reply: Message) -> dict[int, str]:
    return {index: call["id"] for index, call in enumerate(reply.get("tool_calls", ()))}


def as_message(reply: Choice, known_ids: Mapping[int, str]) -> Message:
    """Calls keep the ids that the client has seen."""
    calls = [
        {"id": known_ids.get(index, call.id), "function": {"name": call.name, "arguments": call.raw_arguments}}
        for index, call in enumerate(reply.tool_calls)
    ]
    message: dict[str, Any] = {"content": reply.text, "reasoning_content": reply.reasoning or None, "tool_calls": calls}
    return check_chat([{"role": "assistant", **message}]).messages[0]
