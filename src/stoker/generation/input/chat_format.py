"""Renders a conversation as a prompt, and configures the parser for the reply."""

import copy
import time
from typing import Any

from stoker.checks import MAX_COUNTED_LENGTH, require_at_most
from stoker.errors import RequestError
from stoker.generation.request.types import Chat
from stoker.request_warnings import collect_warnings
from stoker.semaphore import SizeClassSemaphore
from stoker.text import fallback, history, omissions
from stoker.text.capabilities import TemplateCapabilities, thinking_switches
from stoker.text.dates import FIXED_DATE, local_date, split_date
from stoker.text.formats import CallFormat
from stoker.text.image_placeholders import TextPlaceholders
from stoker.text.parser import ParserConfig, Start
from stoker.text.renderer import Renderer
from stoker.text.schemas import Tool
from stoker.text.template import SYSTEM_ROLES, ChatTemplate, Message
from stoker.text.tool_definitions import NAME_SUFFIX, NO_PARAMETERS, fit_tools, normalize_tool

MAX_CHAT_VALUES = 1 << 18
_INDENT = 4
_rendering = SizeClassSemaphore(small=1 << 16)  # characters
_COMMON_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}


class ChatFormat:
    def __init__(
        self, template: ChatTemplate, default_variables: dict[str, Any] | None = None, system_prompt: str = ""
    ) -> None:
        self._system_prompt = system_prompt
        self._default_date, self._default_variables = split_date(default_variables or {})
        template.check_variables(self._default_variables)
        self._template = template
        self._mark = template.controls.mark
        self.capabilities = TemplateCapabilities(template)

    def with_system_prompt(self, text: str) -> "ChatFormat":
        """The copy shares what is known of the template, which is slow to probe."""
        changed = copy.copy(self)
        changed._system_prompt = text
        return changed

    def default_date(self, unix_seconds: float) -> str | None:
        """Returns the date for a chat that has none and began at that time, or None if the template needs none."""
        return self._default_date or (local_date(unix_seconds) if self._template.reads_clock else None)

    def prepare(
        self, chat: Chat, *, constrained: bool = False, placeholders: TextPlaceholders | None = None
    ) -> tuple[str, ParserConfig]:
        """Returns the prompt as marked text, still with its image placeholders, and the parser's config."""
        capabilities = self.capabilities
        thinking = chat.thinking
        if thinking is None and chat.reasoning_effort:
            thinking = chat.reasoning_effort != "none"
        messages = chat.messages[:-1] if chat.continues else chat.messages
        if self._system_prompt and not (messages and messages[0]["role"] in SYSTEM_ROLES):
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        variables = self._variables(thinking, chat.reasoning_effort) | (chat.template_variables or {})
        if date := chat.date or self.default_date(time.time()):
            variables[FIXED_DATE] = date
        renderer = Renderer(self._template, capabilities, variables, placeholders)
        with _rendering.slot(_checked_size(chat)):
            text, calls = self._render_tools(chat, history.place_results_and_names(messages, capabilities), renderer)
        if any(one["role"] == "assistant" and one.get("name") for one in messages) and not capabilities.shows_names:
            omissions.warn_omitted(omissions.ASSISTANT_NAMES)
        text, start, continued = self._begin_reply(text, chat.messages[-1] if chat.continues else {}, thinking)
        forced = constrained or chat.tool_choice == "required"
        if start == "before" and forced and (thinking is False or capabilities.opens_reasoning):
            start = "after"  # reasoning is off, so it must not be opened to escape the grammar

        markers = [marker for fmt in (capabilities.reasoning, calls) if fmt for marker in fmt.markers()]
        functions = [tool["function"] for tool in chat.tools or ()]
        return text, ParserConfig(
            reasoning=capabilities.reasoning,
            start=start,
            continued=continued,
            after_reasoning=capabilities.after_reasoning if capabilities.reasoning else "",
            calls=None if chat.tool_choice == "none" else calls,
            tools={one["name"]: Tool(_parameters(one), bool(one.get("strict"))) for one in functions},
            before_calls=capabilities.before_calls if calls and calls is capabilities.call_format else "\n",
            constrained=constrained,
            controls=frozenset(self._template.controls.find("\n".join(markers))),
            used_ids=frozenset(call["id"] for message in messages for call in message.get("tool_calls", ())),
        )

    def _variables(self, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        variables = self._default_variables | ({} if thinking is None else thinking_switches(thinking))
        if effort and effort != "none":
            named = any(f"{quote}{effort}{quote}" in self._template.source for quote in "'\"")
            variables["reasoning_effort"] = effort if named else _COMMON_EFFORTS.get(effort, effort)
        return variables

    def _render_tools(self, chat: Chat, messages: list[Message], renderer: Renderer) -> tuple[str, CallFormat | None]:
        capabilities = self.capabilities
        if not chat.tools:
            if any("tool_calls" in message for message in messages):
                messages = self._past_calls(messages, capabilities.shows_calls)
            return renderer.render(messages, None), None

        deferred = set(chat.deferred_tools)
        functions = (tool["function"] for tool in chat.tools)
        tools = [normalize_tool(one, capabilities) for one in functions if one["name"] not in deferred]
        fmt = capabilities.call_format or capabilities.described_format
        if fmt and capabilities.shows_tools:
            past = self._past_calls(messages, fmt is capabilities.call_format)
            try:
                return renderer.render(past, fit_tools(tools, capabilities)).replace(NAME_SUFFIX, ""), fmt
            except RequestError:
                # A template that fails on a valid schema gets the fallback. Any other error is raised again here.
                with collect_warnings():
                    renderer.render(past, None)
        if not (fmt and fallback.can_describe(fmt)):
            fmt = fallback.FORMAT
        messages = self._past_calls(messages, fmt is capabilities.call_format)
        if chat.tool_choice != "none":
            messages = fallback.with_instruction(messages, tools, fmt, self._mark)
        return renderer.render(messages, None), fmt

    def _past_calls(self, messages: list[Message], native: bool) -> list[Message]:
        if native:
            return history.native_calls(messages, self.capabilities)
        return fallback.calls_as_text(messages, self.capabilities.described_format, self._mark)

    def _begin_reply(self, text: str, unfinished: Message, thinking: bool | None) -> tuple[str, Start, bool]:
        """Appends the client's `unfinished` reply as the model would have written it, or closes unwanted reasoning."""
        thought, content = unfinished.get("reasoning_content", ""), unfinished.get("content", "")
        if not (fmt := self.capabilities.reasoning):
            if thought:
                omissions.warn_omitted(omissions.REASONING)
            return text + content, "after", bool(content)
        opening, closing = self._mark(fmt.open), self._mark(fmt.close)
        ending = text.rstrip()
        start: Start = "inside" if ending.endswith(opening) else "after" if ending.endswith(closing) else "before"
        if start == "before" and content.lstrip().startswith(opening):  # the client wrote the markers itself
            return text + content, "after" if closing in content else "inside", True
        unwanted = thinking is False and not self.capabilities.has_thinking_switch
        if start == "before" and (thought or unwanted):
            text += opening + self.capabilities.after_reasoning[:1]
            start = "inside"
        if start == "inside":
            text += thought
            if not (content or unwanted):
                return text, start, bool(thought)
            text += self._mark(self.closing)
            start = "after"
        return (text + self._mark(fmt.content_prefix) + content, "after", True) if content else (text, start, False)

    @property
    def closing(self) -> str:
        """The text that forces reasoning to end."""
        fmt, newlines = self.capabilities.reasoning, self.capabilities.after_reasoning
        return newlines[:1] + fmt.close + fmt.after_close + newlines if fmt else ""


def _checked_size(chat: Chat) -> int:
    """Returns roughly the chat's length as indented JSON. A template copies it, and holds the GIL to write it."""
    size = count = 0
    fields = {"tools": chat.tools, "chat_template_kwargs": chat.template_variables, "messages": chat.messages}
    for name, value in fields.items():
        level: list[Any] = [value]
        indent = 0
        while level:
            count += len(level)
            size += indent * len(level)
            require_at_most(count, MAX_CHAT_VALUES, name, "JSON values in a conversation and its tools")
            children: list[Any] = []
            for one in level:
                if isinstance(one, str):
                    size += len(one)
                elif isinstance(one, dict):
                    size += sum(map(len, one))
                    children += one.values()
                elif isinstance(one, list):
                    children += one
                elif isinstance(one, int):
                    size += one.bit_length()
            level = children
            indent += _INDENT
        require_at_most(size, MAX_COUNTED_LENGTH, name, "characters in a conversation and its tools")
    return size


def _parameters(function: Message) -> dict[str, Any]:
    given: dict[str, Any] | None = function.get("parameters")
    return NO_PARAMETERS if given is None else given
