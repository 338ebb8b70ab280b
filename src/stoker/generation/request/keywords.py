"""Requests from keywords, which are the library's arguments and the terms that each dialect translates into."""

from typing import Any

from stoker.generation.request.chat import ChatOptions, check_chat
from stoker.generation.request.constraints import Constraints, take_constraint
from stoker.generation.request.terms import TermKeywords
from stoker.generation.request.types import (
    Chat,
    ExtraOutputs,
    Raw,
    Request,
    Sampling,
    check_raw,
    check_sampling,
    take_extra_outputs,
)


class InfillKeywords(Sampling, Constraints, TermKeywords, total=False):
    pass


class RawKeywords(InfillKeywords, ExtraOutputs, total=False):
    pass


class ChatKeywords(RawKeywords, ChatOptions, total=False):
    pass


def chat_request(messages: Any, **keywords: Any) -> Request:
    chat = check_chat(messages, **{name: keywords.pop(name, None) for name in ChatOptions.__annotations__})
    return _request(chat, keywords)


def raw_request(prompt: Any, echo: Any = False, input_embeds: Any = None, **keywords: Any) -> Request:
    return _request(check_raw(prompt, echo, input_embeds), keywords)


def _request(prompt: Chat | Raw, keywords: dict[str, Any]) -> Request:
    constraint, probing = take_constraint(keywords), take_extra_outputs(keywords)
    return Request(prompt, check_sampling(keywords), constraint, probing=probing)
