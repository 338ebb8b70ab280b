"""What a template does with each kind of message, found by rendering samples when a request first needs to know."""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from stoker.errors import RequestError
from stoker.text.formats import CALL_FORMATS, REASONING_FORMATS, CallFormat, ReasoningFormat
from stoker.text.parser import ParserConfig, ReplyParser
from stoker.text.schemas import Tool
from stoker.text.template import ChatTemplate

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "content")
_NAME, _ARGUMENTS = "sample_tool", {"sample_count": 7, "sample_word": "SAMPLEWORD"}
_PROPERTIES = {
    "sample_count": {"type": "integer", "description": "A count"},
    "sample_word": {"type": "string", "description": "A word"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "SAMPLETOOL", "parameters": _PARAMETERS}}]


def thinking_switches(on: bool) -> dict[str, Any]:
    return {"enable_thinking": on, "thinking": on}


def with_reasoning(message: Message, field: str, text: str) -> Message:
    if field != "content":
        return message | {field: text}
    return message | {"content": [{"type": "thinking", "thinking": text}, {"type": "text", "text": message["content"]}]}


class TemplateCapabilities:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @cached_property
    def no_tools(self) -> list[Message] | None:
        """How to say that there are none."""
        return None if self._try([_say("user")], None) or not self._try([_say("user")], []) else []

    @cached_property
    def shows_tools(self) -> bool:
        return _NAME in self._try([_say("user")], _TOOLS)

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Those without a description or parameters."""
        return bool(self._try([_say("user")], [{"type": "function", "function": {"name": _NAME}}]))

    @cached_property
    def takes_objects(self) -> bool:
        """As a call's arguments."""
        text = self._try(_loop(_ARGUMENTS), _TOOLS)
        return "SAMPLEWORD" in text and repr(_ARGUMENTS) not in text

    @cached_property
    def takes_text(self) -> bool:
        """As a call's arguments, and writes it unchanged."""
        return '{"SAMPLE' in self._try(_loop('{"SAMPLE'), _TOOLS)

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The one that reads a rendered call back. Some differ only in whitespace, which then decides."""
        text = self._try_loop(self._loop())
        readers = [form for form in CALL_FORMATS.values() if _reads_sample(form, text)]
        return max(readers, key=lambda form: all(marker in text for marker in form.markers()), default=None)

    @cached_property
    def shows_results(self) -> bool:
        return "SAMPLERESULT" in self._try_loop(self._loop())

    @cached_property
    def shows_parallel_calls(self) -> bool:
        return self._try_loop(self._loop(count=2)).count("SAMPLEWORD") == 2

    @cached_property
    def takes_any_id(self) -> bool:
        return bool(self._try_loop(self._loop(call_id="call_of_another_length")))

    @cached_property
    def no_content(self) -> str | None:
        """How to say that a message has only calls. One template writes a whole extra turn for an empty string."""
        empty, null = (len(self._try_loop(self._loop(content=content))) for content in ("", None))
        return None if 0 < null < empty else ""

    @cached_property
    def before_calls(self) -> str:
        found = re.search(r"SAMPLETEXT(\n*)", self._try_loop(self._loop(content="SAMPLETEXT")))
        return found[1] if found else "\n"

    @cached_property
    def shows_system(self) -> bool:
        """As the first message, also in the middle of a tool loop."""
        looping = self._try([_say("system"), *self._loop()], _TOOLS)
        return self._in_order("system", "user") and (not looping or "SAMPLE-system" in looping)

    @cached_property
    def shows_developer(self) -> bool:
        return self._in_order("developer", "user")

    @cached_property
    def late_roles(self) -> frozenset[str]:
        """Those that keep their place and their text after the first message."""
        before = ("system", "user", "assistant")
        return frozenset(role for role in ("system", "developer") if self._in_order(*before, role, "user", role))

    @cached_property
    def alternates(self) -> bool:
        return not self._in_order("user", "user") and self._in_order("user", "assistant", "user")

    @cached_property
    def reasoning(self) -> ReasoningFormat | None:
        source = self._template.source
        # A marker like harmony's <|end|> also ends the turns of models that never reason.
        known = REASONING_FORMATS.values()
        return next(
            (form for form in known if form.open in source or (form.close in source and not form.reopens)), None
        )

    @cached_property
    def reasoning_field(self) -> str:
        """Where an earlier message's reasoning goes."""
        shown = (field for field in REASONING_FIELDS if re.search(r"(?<!')SAMPLETHOUGHT", self._replay(field, "")))
        return next(shown, REASONING_FIELDS[0])

    @cached_property
    def reasons_beside_text(self) -> bool:
        """A message with calls may have both reasoning and content."""
        return bool(self._replay(self.reasoning_field, "SAMPLETEXT")) or not self._replay(self.reasoning_field, "")

    @cached_property
    def switches_thinking(self) -> bool:
        return self._prompt(thinking=True) != self._prompt(thinking=False)

    @cached_property
    def opens_reasoning(self) -> bool:
        """When thinking is on, so the model never has to."""
        return self.reasoning is not None and self._prompt(thinking=True).rstrip().endswith(self.reasoning.open)

    @cached_property
    def after_reasoning(self) -> str:
        close = re.escape(self.reasoning.close if self.reasoning else "")
        replayed = re.search(rf"{close}(\n*)SAMPLETEXT", self._replay(self.reasoning_field, "SAMPLETEXT"))
        found = replayed or re.search(rf"{close}(\n*)\Z", self._prompt(thinking=False))
        return found[1] if found else ""

    def writes_images(self, placeholder: str) -> bool:
        """As this marked text, given an image part."""
        return self._template.controls.unmark(placeholder) in self._image_sample

    @cached_property
    def _image_sample(self) -> str:
        return self._try([{"role": "user", "content": [{"type": "image"}]}], self.no_tools)

    def _prompt(self, thinking: bool) -> str:
        return self._try([_say("user")], self.no_tools, thinking_switches(thinking))

    def _replay(self, field: str, content: str) -> str:
        question, reply, result = self._loop(content=content)
        reply = with_reasoning(reply, field, "SAMPLETHOUGHT")
        return self._try([question, reply, result], _TOOLS, thinking_switches(True))

    def _in_order(self, *roles: str) -> bool:
        messages = [{"role": role, "content": f"SAMPLE{index}"} for index, role in enumerate(roles)]
        found = re.findall(r"SAMPLE\d", self._try(messages, self.no_tools))
        return found == [message["content"] for message in messages]

    def _loop(self, **options: Any) -> list[Message]:
        return _loop(_ARGUMENTS if self.takes_objects else json.dumps(_ARGUMENTS), **options)

    def _try_loop(self, messages: list[Message]) -> str:
        """Only what follows the question, since a description of tools has examples of calls."""
        return self._try(messages, _TOOLS).partition("SAMPLE-user")[2]

    def _try(self, messages: list[Message], tools: list[Message] | None, variables: Message | None = None) -> str:
        with suppress(RequestError):
            return self._template.controls.unmark(self._template.render(messages, tools, variables))
        return ""


def _say(role: str) -> Message:
    return {"role": role, "content": f"SAMPLE-{role}"}


def _loop(arguments: Any, count: int = 1, call_id: str = "sampleid", content: str | None = "") -> list[Message]:
    ids = [f"{call_id}{index}" for index in range(count)]
    calls = [{"id": one, "type": "function", "function": {"name": _NAME, "arguments": arguments}} for one in ids]
    results = [{"role": "tool", "tool_call_id": one, "name": _NAME, "content": "SAMPLERESULT"} for one in ids]
    return [_say("user"), {"role": "assistant", "content": content, "tool_calls": calls}, *results]


def _reads_sample(form: CallFormat, text: str) -> bool:
    if not form.triggers:
        before, brace, after = text.partition("{")
        # Any marker of a call would be one that we do not know.
        text = "" if re.search(r"tool|call|function", before, re.IGNORECASE) else brace + after
    parser = ReplyParser(ParserConfig(calls=form, tools={_NAME: Tool(_PARAMETERS)}))
    events = parser.feed(text.encode()) + parser.finish()
    with suppress(ValueError):
        arguments = json.loads(b"".join(event.data for event in events if event.kind == "arguments"))
        return arguments == _ARGUMENTS and [event.data for event in events if event.kind == "call"] == [_NAME.encode()]
    return False
