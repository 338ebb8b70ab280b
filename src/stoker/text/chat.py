"""A model's way of chatting: the prompt for a conversation, and what to expect after it."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Protocol

from stoker.errors import RequestError
from stoker.text import fallback, history
from stoker.text.capabilities import Message, TemplateCapabilities, thinking_switches
from stoker.text.formats import CallFormat
from stoker.text.image_placeholders import TextPlaceholders
from stoker.text.parser import ParserConfig
from stoker.text.schemas import Tool
from stoker.text.template import ChatTemplate

NO_PARAMETERS: dict[str, Any] = {"type": "object", "properties": {}}
_COMMON_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
Start = Literal["before", "inside", "after"]
_Render = Callable[[list[Message], list[Message] | None], str]


class Conversation(Protocol):
    @property
    def messages(self) -> list[Message]: ...
    @property
    def tools(self) -> list[Message] | None: ...
    @property
    def tool_choice(self) -> str: ...
    @property
    def thinking(self) -> bool | None: ...
    @property
    def reasoning_effort(self) -> str | None: ...
    @property
    def continues(self) -> bool: ...
    @property
    def template_variables(self) -> dict[str, Any] | None: ...


class ChatFormat:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._mark = template.controls.mark
        self.capabilities = TemplateCapabilities(template)

    def prepare(
        self, chat: Conversation, *, constrained: bool = False, placeholders: TextPlaceholders | None = None
    ) -> tuple[str, ParserConfig]:
        """The prompt as marked text. The `placeholders` that the messages hold are still in it."""
        capabilities = self.capabilities
        thinking = chat.thinking
        if thinking is None and chat.reasoning_effort:
            thinking = chat.reasoning_effort != "none"
        messages = chat.messages[:-1] if chat.continues else chat.messages
        variables = self._variables(thinking, chat.reasoning_effort) | (chat.template_variables or {})
        text, calls = self._render_tools(chat, messages, partial(self._render, variables, placeholders))
        text, start, continued = self._begin_reply(text, chat.messages[-1] if chat.continues else {}, thinking)
        forced = constrained or chat.tool_choice == "required"
        if start == "before" and forced and (thinking is False or capabilities.opens_reasoning):
            start = "after"  # reasoning is off, and must not be a way around the grammar

        markers = [marker for form in (capabilities.reasoning, calls) if form for marker in form.markers()]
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
        variables = {} if thinking is None else thinking_switches(thinking)
        if effort and effort != "none":
            named = any(f"{quote}{effort}{quote}" in self._template.source for quote in "'\"")
            variables["reasoning_effort"] = effort if named else _COMMON_EFFORTS.get(effort, effort)
        return variables

    def _render_tools(
        self, chat: Conversation, messages: list[Message], render: _Render
    ) -> tuple[str, CallFormat | None]:
        capabilities = self.capabilities
        if not chat.tools:
            if any("tool_calls" in message for message in messages):
                native = capabilities.takes_objects or capabilities.takes_text
                messages = self._past_calls(messages, native)
            return render(messages, None), None

        tools = [_shown(tool["function"], capabilities) for tool in chat.tools]
        form = capabilities.call_format
        if form and capabilities.shows_tools:
            try:
                return render(self._past_calls(messages, True), tools), form
            except RequestError:
                # Templates that walk a schema trip over some valid ones. Any other fault is raised again here.
                render(self._past_calls(messages, True), None)
        if not (form and fallback.can_teach(form)):
            form = fallback.FORMAT
        messages = self._past_calls(messages, form is capabilities.call_format)
        if chat.tool_choice != "none":
            messages = fallback.with_instruction(messages, tools, form, self._mark)
        return render(messages, None), form

    def _past_calls(self, messages: list[Message], native: bool) -> list[Message]:
        return (
            history.native_calls(messages, self.capabilities)
            if native
            else fallback.calls_as_text(messages, self._mark)
        )

    def _render(
        self,
        variables: dict[str, Any],
        placeholders: TextPlaceholders | None,
        messages: list[Message],
        tools: list[Message] | None,
    ) -> str:
        capabilities = self.capabilities
        messages = [
            fallback.as_user(message) if message["role"] == "tool" and not capabilities.shows_results else message
            for message in messages
        ]
        messages = history.placed_instructions(messages, capabilities)
        if len(messages) > 1 and capabilities.alternates:
            messages = history.alternating(messages)
        messages = [history.replayed(message, capabilities) for message in messages]
        render = partial(self._template.render, tools=tools or capabilities.no_tools, variables=variables)
        if placeholders and capabilities.writes_images(placeholders.placeholder):
            return placeholders.render_as_parts(messages, render)
        return render(messages)

    def _begin_reply(self, text: str, begun: Message, thinking: bool | None) -> tuple[str, Start, bool]:
        """Adds what the client has `begun` as the model would have written it, or else ends unwanted reasoning."""
        thought, content = begun.get("reasoning_content", ""), begun.get("content", "")
        if not (form := self.capabilities.reasoning):
            return text + content, "after", bool(content)
        opening, closing = self._mark(form.open), self._mark(form.close)
        ending = text.rstrip()
        start: Start = "inside" if ending.endswith(opening) else "after" if ending.endswith(closing) else "before"
        if start == "before" and content.lstrip().startswith(opening):  # the client wrote the markers itself
            return text + content, "after" if closing in content else "inside", True
        unwanted = thinking is False and not self.capabilities.switches_thinking
        if start == "before" and (thought or unwanted):
            text, start = text + opening + self.capabilities.after_reasoning[:1], "inside"
        if start == "inside":
            text += thought
            if not (content or unwanted):
                return text, start, bool(thought)
            text, start = text + self._mark(self.closing), "after"
        return (text + self._mark(form.content_prefix) + content, "after", True) if content else (text, start, False)

    @property
    def closing(self) -> str:
        """What ends reasoning that the model has not ended."""
        form, after_reasoning = self.capabilities.reasoning, self.capabilities.after_reasoning
        return after_reasoning[:1] + form.close + form.after_close + after_reasoning if form else ""


def _parameters(function: Message) -> dict[str, Any]:
    given: dict[str, Any] | None = function.get("parameters")
    return NO_PARAMETERS if given is None else given


def _shown(function: Message, capabilities: TemplateCapabilities) -> Message:
    """The same tool gives the same prompt, whichever dialect it came through."""
    defaults = {"description": "", "parameters": NO_PARAMETERS}
    fields = {key: function.get(key) for key in ("name", *defaults)}
    if None in fields.values() and not capabilities.takes_bare_tools:
        fields = {key: defaults[key] if value is None else value for key, value in fields.items()}
    return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}
