"""Builds requests from the library's keywords."""

from typing import Any, TypedDict

from stoker.checks import checked
from stoker.generation.request import types
from stoker.generation.request.chat import ChatOptions, check_chat
from stoker.generation.request.constraints import Constraints, take_constraint
from stoker.protocol.request import Priority


class SchedulingKeywords(TypedDict, total=False):
    priority: Priority | None
    cache_salt: str | None


class InfillKeywords(types.Sampling, Constraints, SchedulingKeywords, total=False):
    pass


class RawKeywords(InfillKeywords, types.ExtraOutputs, total=False):
    return_progress: bool | None


class ChatKeywords(RawKeywords, ChatOptions, total=False):
    pass


def chat_request(messages: Any, **keywords: Any) -> types.Request:
    scheduling = types.take_scheduling(keywords)
    chat = check_chat(messages, **{name: keywords.pop(name, None) for name in ChatOptions.__annotations__})
    return _request(chat, scheduling, keywords)


def raw_request(prompt: Any, echo: Any = False, input_embeds: Any = None, **keywords: Any) -> types.Request:
    scheduling = types.take_scheduling(keywords)
    return _request(types.check_raw(prompt, echo, input_embeds), scheduling, keywords)


def _request(
    prompt: types.Chat | types.Raw, scheduling: types.SchedulingOptions, keywords: dict[str, Any]
) -> types.Request:
    constraint = take_constraint(keywords)
    extra = types.take_extra_outputs(keywords)
    progress = bool(checked(keywords.pop("return_progress", None), bool | None, "return_progress"))
    sampling = types.check_sampling(keywords)
    return scheduling.request(prompt, sampling, constraint=constraint, extra_outputs=extra, return_progress=progress)
