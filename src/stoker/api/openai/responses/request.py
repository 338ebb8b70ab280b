"""The body of POST /v1/responses."""

from typing import Any, Literal

from msgspec.structs import replace

from stoker.api.dialect import dismiss_rest, inline, known_as, required, take
from stoker.api.openai.responses import stored
from stoker.api.openai.responses.items import BRING_TOOLS, Item, item_type, to_messages
from stoker.api.openai.responses.tools import Toolbox
from stoker.checks import checked
from stoker.errors import RequestError
from stoker.generation.request.constraints import take_constraint
from stoker.generation.request.keywords import chat_request
from stoker.generation.request.types import Sampling, SchedulingOptions

NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "session": "previous_response_id",
}
_LOGPROBS = "message.output_text.logprobs"

# These ask nothing of the reply. `max_tool_calls` limits hosted tools, which are never called.
_HINTS = {
    "user", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options",
    "client_metadata", "stream_options", "max_tool_calls", "storage_routing", "text.verbosity", "reasoning.summary",
    "reasoning.generate_summary", "reasoning.context",
}  # fmt: skip
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "context_management": ([],),
    "n": (1,),
    **dict.fromkeys(("conversation", "prompt", "moderation", "session", "messages"), ()),
}


class ResponseRequest:
    """`request` holds only the new messages. `path` has the stored responses before them."""

    def __init__(self, fields: dict[str, Any], scheduling: SchedulingOptions) -> None:
        self.store = take(fields, "store", bool) is not False
        self.instructions: str | None = take(fields, "instructions", str)
        self.previous: str | None = take(fields, "previous_response_id", str)
        self.path = []
        if self.previous is not None:
            self.path = stored.chain(self.previous, "previous_response_id", missing="previous_response_not_found")
        self.items = _take_items(fields)
        if not (messages := to_messages(self.items)):
            raise RequestError("input must hold at least one message", param="input")

        self.toolbox = Toolbox()
        offered = self.toolbox.add(fields.pop("tools", []), "tools")
        for item in [*stored.items_of(self.path), *self.items]:
            if item.get("type") in BRING_TOOLS:
                self.toolbox.add(item.get("tools"), "input.tools")
        tool_choice = checked(fields.pop("tool_choice", "auto"), Any, "tool_choice")

        inline(fields, "text")
        inline(fields, "reasoning")
        text_format = checked(fields.get("text.format", {"type": "text"}), Any, "text.format")
        constraint = take_constraint(fields, {"text.format": "response_format"})
        keywords = self.toolbox.keywords(tool_choice) | _take_keywords(fields)
        with known_as(NAMES):
            self.request = replace(chat_request(messages, **keywords, **scheduling._asdict()), constraint=constraint)

        take(fields, "truncation", Literal["auto", "disabled"])  # "auto" permits a cut, and we never make one
        sampling = self.request.sampling
        self.echo = {
            "store": self.store,
            "instructions": self.instructions,
            "previous_response_id": self.previous,
            "metadata": take(fields, "metadata", dict[str, Any]) or {},
            "tools": offered,
            "tool_choice": tool_choice,
            "parallel_tool_calls": keywords["parallel_tool_calls"] is not False,
            "text": {"format": text_format},
            "reasoning": {"effort": keywords["reasoning_effort"], "summary": None},
            "truncation": "disabled",
            "max_output_tokens": sampling.get("max_tokens"),
            **{name: sampling.get(name) for name in ("temperature", "top_p", "top_logprobs")},
        }
        dismiss_rest(fields, _UNSUPPORTED, _HINTS)


def _take_items(fields: dict[str, Any]) -> list[Item]:
    given = checked(required(fields, "input"), str | list[dict[str, Any]], "input")
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    for index, item in enumerate(given):
        if item_type(item, f"input[{index}]") == "item_reference":
            given[index] = stored.referenced(item.get("id"), f"input[{index}].id")
    return list(given)


def _take_keywords(fields: dict[str, Any]) -> dict[str, Any]:
    names = [name for name in Sampling.__annotations__ if name != "n"]
    keywords = {name: fields.pop(name, None) for name in (*names, "parallel_tool_calls", "chat_template_kwargs")}
    limit = fields.pop("max_output_tokens", keywords["max_tokens"])
    if keywords["max_tokens"] not in (None, limit):
        raise RequestError("max_output_tokens contradicts max_tokens", param="max_output_tokens")
    keywords["max_tokens"] = limit
    keywords["reasoning_effort"] = fields.pop("reasoning.effort", None)
    if _LOGPROBS in (take(fields, "include", list[str]) or ()) or keywords["top_logprobs"]:
        keywords["logprobs"] = True
    return keywords
