"""Requests from keywords, which are the library's arguments and the terms that each dialect translates into."""

from typing import Any

from stoker.generation.constraints import Constraints, take_constraint
from stoker.generation.conversation import ChatOptions, check_chat
from stoker.generation.request import Request, Sampling, check_raw, check_sampling
from stoker.generation.terms import TermKeywords


class RawKeywords(Sampling, Constraints, TermKeywords, total=False):
    pass


class ChatKeywords(RawKeywords, ChatOptions, total=False):
    pass


def chat_request(messages: Any, **keywords: Any) -> Request:
    chat = check_chat(messages, **{name: keywords.pop(name, None) for name in ChatOptions.__annotations__})
    constraint = take_constraint(keywords)
    return Request(chat, check_sampling(keywords), constraint)


def raw_request(prompt: Any, echo: Any = False, **keywords: Any) -> Request:
    constraint = take_constraint(keywords)
    return Request(check_raw(prompt, echo), check_sampling(keywords), constraint)
