"""Converts between stored turns and messages, images and requests."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import msgspec
from msgspec.structs import replace

from stoker.block_files import MediaRun
from stoker.errors import RequestError
from stoker.generation.frames import Choice, aggregate_choice
from stoker.generation.input.multimodal import ImagePlaceholder, images_of
from stoker.generation.input.processor import InputProcessor, Prompt
from stoker.generation.output.processor import OutputProcessor
from stoker.generation.request.chat import check_chat
from stoker.generation.request.types import Chat, Constraint, Raw, Request, check_sampling
from stoker.images.input import NO_IMAGES, ImageInput, Parts, Stored, join_parts
from stoker.protocol.output import EngineOutput
from stoker.protocol.request import DEFAULT_PRIORITY
from stoker.request_warnings import warn
from stoker.sessions.records import Content, Message, Turn, tokens_of


def trim(turn: Turn) -> Turn:
    """Drops the settings that only the turn's own child needs. Each turn repeats them, and tools can be large."""
    chat = turn.content.chat and {"continues": turn.content.chat.get("continues")}
    content = replace(turn.content, chat=chat, sampling={}, constraint=None, instructions=None, attachment=None)
    return replace(turn, content=content)


def conversation(earlier: list[Turn], last: Content) -> list[Message]:
    """Returns the messages that `last` replies to."""
    rounds: list[tuple[Content, Message]] = []
    for content in [*(turn.content for turn in earlier), last]:
        if content.resumes:
            rounds[-1] = rounds[-1][0], content.reply
            continue
        if content.parent_reply is not None:
            rounds[-1] = rounds[-1][0], content.parent_reply
        rounds.append((content, content.reply))
    messages = [{"role": "system", "content": last.instructions}] if last.instructions else []
    for content, reply in rounds[:-1]:
        messages += content.messages
        messages.append(_concatenate(messages.pop(), reply) if (content.chat or {}).get("continues") else reply)
    if last.omits_images:
        messages = list(map(_without_images, messages))
    return list(map(_from_stored, messages + rounds[-1][0].messages))


def _without_images(message: Message) -> Message:
    if not stored_urls([message]):
        return message
    warn("omitted_content", "session", f"The images of earlier turns were left out, because {NO_IMAGES}")
    texts = (part.get("text", f"[An image was left out: {NO_IMAGES}.]") for part in message["content"])
    return message | {"content": join_parts(texts)}


def _concatenate(start: Message, rest: Message) -> Message:
    growing = ("content", "reasoning_content", "tool_calls")
    return start | rest | {key: start[key] + rest[key] for key in growing if key in start and key in rest}


def restore_request(inputs: InputProcessor, path: list[Turn], length: int) -> tuple[Request, Prompt]:
    """Rebuilds the last turn's request. The prompt resumes its reply after `length` tokens in all."""
    content = path[-1].content
    tokens = tokens_of(path)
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
    (prompt,) = inputs.prompts(request, lambda _marked: ids)
    if content.chat is None:
        prompt = prompt._replace(images=kept_images(inputs, path, len(ids)))
    return request, prompt._replace(resumed=tuple(tokens[len(ids) : length]))


def reparse_reply(inputs: InputProcessor, request: Request, prompt: Prompt, more: Choice | None = None) -> Choice:
    """Parses the resumed tokens and `more` as one reply, since a cut can fall inside a character."""
    ended = more is not None and more.finish_reason in ("stop", "tool_calls")
    output = EngineOutput(
        rid="",
        token_ids=[*prompt.resumed, *(more.token_ids if more else ())],
        finish_reason="stop" if ended else "length",
        matched=more.stopped_by if more and isinstance(more.stopped_by, int) else None,
    )
    processor = OutputProcessor(0, request, prompt._replace(resumed=()), inputs.tokenizer)
    return aggregate_choice(processor.feed(output))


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


def to_stored(message: Message) -> Message:
    """Embeds the image files as OpenAI's data URLs, so an exported message can be sent again."""
    if not isinstance(parts := message["content"], Parts):
        return message
    return message | {"content": list(map(_part_to_stored, parts))}


def _from_stored(message: Message) -> Message:
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": Parts(map(_part_from_stored, parts))}


def stored_urls(messages: list[Message]) -> list[str]:
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part["image_url"]["url"] for parts in contents for part in parts if "image_url" in part]


def kept_images(inputs: InputProcessor, path: list[Turn], length: int) -> tuple[ImagePlaceholder, ...]:
    """Returns the images within the last turn's first `length` tokens, for a raw prompt that continues them."""
    runs = [run for run in path[-1].content.media if run[0] < length] if path else []
    if not runs:
        return ()
    images = images_of([_from_stored(message) for turn in path for message in turn.content.messages])
    processed = {image.hash: image for image in inputs.multimodal_for(images).load(images)}
    placed = []
    while runs:
        if (image := processed.get(runs[0][2])) is None:
            raise RequestError("This session's images were prepared for another model", param="session")
        own, runs = runs[: image.layout.tiles], runs[image.layout.tiles :]
        if len(own) < image.layout.tiles or own[-1][1] >= length:
            raise RequestError("session.offset is inside an image", param="session.offset")
        placed.append(ImagePlaceholder(image, [(first, last) for first, last, _ in own]))
    return tuple(placed)


def first_difference(one: Sequence[MediaRun], other: Sequence[MediaRun]) -> int | None:
    """Returns the first position at which the images differ, though the token ids may be equal."""
    differing = (pair for pair in zip_longest(one, other) if pair[0] != pair[1])
    return min((run[0] for run in next(differing, ()) if run), default=None)


def _part_to_stored(part: str | ImageInput) -> Message:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": part.data_url(), "detail": "low" if part.low_detail else "auto"}}


def _part_from_stored(part: Message) -> str | ImageInput:
    if image := part.get("image_url"):
        return ImageInput(Stored(image["url"]), "session", low_detail=image["detail"] == "low")
    return str(part["text"])
