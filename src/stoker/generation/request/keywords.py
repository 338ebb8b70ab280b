"""Builds requests from the library's keywords."""

from typing import Any, TypedDict

from stoker.generation.request.chat import ChatOptions, check_chat
from stoker.generation.request.constraints import Constraints, take_constraint
from stoker.generation.request.types import (
    Chat,
    ExtraOutputs,
    Raw,
    Request,
    Sampling,
    SchedulingOptions,
    check_raw,
    check_sampling,
    check_scheduling,
    take_extra_outputs,
)
from stoker.protocol.request import Priority


class SchedulingKeywords(TypedDict, total=False):
    priority: Priority | None
    cache_salt: str | None


class InfillKeywords(Sampling, Constraints, SchedulingKeywords, total=False):
    pass


class RawKeywords(InfillKeywords, ExtraOutputs, total=False):
    pass


class ChatKeywords(RawKeywords, ChatOptions, total=False):
    pass


def take_scheduling(keywords: dict[str, Any]) -> SchedulingOptions:
    return check_scheduling(keywords.pop("priority", None), keywords.pop("cache_salt", None))


def chat_request(messages: Any, **keywords: Any) -> Request:
    scheduling = take_scheduling(keywords)
    chat = check_chat(messages, **{name: keywords.pop(name, None) for name in ChatOptions.__annotations__})
    return _request(chat, scheduling, keywords)


def raw_request(prompt: Any, echo: Any = False, input_embeds: Any = None, **keywords: Any) -> Request:
    scheduling = take_scheduling(keywords)
    return _request(check_raw(prompt, echo, input_embeds), scheduling, keywords)


def _request(prompt: Chat | Raw, scheduling: SchedulingOptions, keywords: dict[str, Any]) -> Request:
    constraint = take_constraint(keywords)
    extra_outputs = take_extra_outputs(keywords)
    return scheduling.request(prompt, check_sampling(keywords), constraint=constraint, extra_outputs=extra_outputs)
