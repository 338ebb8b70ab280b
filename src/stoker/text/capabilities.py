"""Detects what a chat template supports by rendering sample messages. Each probe runs on first use."""

import json
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from stoker.errors import RequestError
from stoker.text.formats import CALL_FORMATS, REASONING_FORMATS, CallFormat, Envelope, ReasoningFormat
from stoker.text.parser import ParserConfig, ReplyParser
from stoker.text.schemas import Schema, Tool
from stoker.text.template import SYSTEM_ROLES, ChatTemplate, Message

INLINE = "inline"  # In place of a field's name, this means that reasoning is in the content, between its markers.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "content")
# The variables with which templates keep the reasoning of earlier turns.
_KEEP_REASONING = {
    "preserve_thinking": True,
    "keep_past_thinking": True,
    "clear_thinking": False,
    "drop_thinking": False,
    "truncate_history_thinking": False,
}
_NAME = "sample_tool"
_ARGUMENTS = {"sample_count": 7, "sample_word": "SAMPLEWORD"}
_PROPERTIES = {
    "sample_count": {"type": "integer", "description": "SAMPLECOUNT"},
    "sample_word": {"type": "string", "description": "A word"},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "SAMPLETOOL", "parameters": _PARAMETERS}}]
_UNUSUAL: Schema = {"anyOf": [{"$ref": "#/$defs/SAMPLEKEY"}], "$defs": {"SAMPLEKEY": {"pattern": "SAMPLEKEY"}}}


def thinking_switches(on: bool) -> dict[str, Any]:
    return {"enable_thinking": on, "thinking": on}


class TemplateCapabilities:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    @cached_property
    def no_tools(self) -> list[Message] | None:
        """The value to pass as `tools` when there are none."""
        return None if self._try([_sample("user")], None) or not self._try([_sample("user")], []) else []

    @cached_property
    def shows_tools(self) -> bool:
        return _NAME in self._try([_sample("user")], _TOOLS)

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Whether a tool may lack a description and parameters."""
        return bool(self._try([_sample("user")], [{"type": "function", "function": {"name": _NAME}}]))

    @cached_property
    def prints_schemas(self) -> bool:
        """Whether a tool's schema is rendered with all its keywords, as JSON would be."""
        return self._with_schema(_UNUSUAL | {"properties": {"type": _UNUSUAL}}).count("SAMPLEKEY") >= 6

    @cached_property
    def prints_bare_schemas(self) -> bool:
        """Like `prints_schemas`, for a schema without `properties`."""
        return self._with_schema(_UNUSUAL).count("SAMPLEKEY") >= 3

    @cached_property
    def shows_arguments(self) -> bool:
        """Whether an argument's type and description are rendered."""
        count = _PROPERTIES["sample_count"]
        one, other = (self.render_arguments({"sample": count | {"type": kind}}) for kind in ("integer", "boolean"))
        return "SAMPLECOUNT" in one and one != other

    @cached_property
    def prompt_without_arguments(self) -> str:
        return self.render_arguments({})

    def render_arguments(self, properties: Schema) -> str:
        """Returns a prompt whose one tool has these arguments, or "" if the template fails on them."""
        return self._with_schema({"type": "object", "properties": properties})

    @cached_property
    def takes_object_args(self) -> bool:
        text = self._try(_loop(_ARGUMENTS), _TOOLS)
        return "SAMPLEWORD" in text and repr(_ARGUMENTS) not in text

    @cached_property
    def takes_string_args(self) -> bool:
        """Whether arguments given as a string are rendered unchanged."""
        return '{"SAMPLE' in self._try(_loop('{"SAMPLE'), _TOOLS)

    @cached_property
    def call_format(self) -> CallFormat | None:
        """The format that parses a rendered call. Whitespace breaks ties."""
        text = self._try_loop(self._loop())
        matches = [fmt for fmt in CALL_FORMATS.values() if _parses_sample(fmt, text)]
        return max(matches, key=lambda fmt: all(marker in text for marker in fmt.markers()), default=None)

    @cached_property
    def described_format(self) -> CallFormat | None:
        """The call format that the template's instructions describe or imply, if it renders no calls itself."""
        text = self._try([_sample("user")], _TOOLS) if self.shows_tools and not self.shows_calls else ""
        formats = (fmt for fmt in CALL_FORMATS.values() if fmt.triggers and isinstance(fmt.arguments, Envelope))
        implied = next((fmt for fmt in CALL_FORMATS.values() if fmt.cue and fmt.cue in text), None)
        return next((fmt for fmt in formats if all(marker in text for marker in fmt.markers())), implied)

    @cached_property
    def shows_calls(self) -> bool:
        return self.takes_object_args or self.takes_string_args

    @cached_property
    def shows_preambles(self) -> bool:
        """Whether the text beside calls is rendered before them, also with reasoning and in later turns."""
        later = self._try_loop([*self._loop(content="SAMPLETEXT"), _sample("assistant"), _sample("user")])
        texts = (later, self._replay(self.reasoning_field, "SAMPLETEXT") if self.reasoning else later)
        return all("SAMPLEWORD" in text.partition("SAMPLETEXT")[2] for text in texts)

    @cached_property
    def shows_orphan_results(self) -> bool:
        """Whether a result that follows no call is rendered."""
        return self._in_order("user", "tool", "assistant", "tool", "assistant", "user")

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
        """The content for a message that has only calls. One template renders an extra turn for ""."""
        empty, null = (len(self._try_loop(self._loop(content=content))) for content in ("", None))
        return None if 0 < null < empty else ""

    @cached_property
    def before_calls(self) -> str:
        found = re.search(r"SAMPLETEXT(\n*)", self._try_loop(self._loop(content="SAMPLETEXT")))
        return found[1] if found else "\n" if self.call_format and self.call_format.separator == "\n" else ""

    @cached_property
    def first_roles(self) -> frozenset[str]:
        """Which of "system" and "developer" are rendered as the first message, also during a tool loop."""
        looping = {role: self._try([_sample(role), *self._loop()], _TOOLS) for role in SYSTEM_ROLES}
        shown = (role for role, text in looping.items() if not text or f"SAMPLE-{role}" in text)
        return frozenset(role for role in shown if self._in_order(role, "user"))

    @cached_property
    def late_roles(self) -> frozenset[str]:
        """Which of "system" and "developer" keep their position and text after the first message."""
        before = ("system", "user", "assistant")
        return frozenset(role for role in SYSTEM_ROLES if self._in_order(*before, role, "user", role))

    @cached_property
    def needs_alternation(self) -> bool:
        return not self._in_order("user", "user") and self._in_order("user", "assistant", "user")

    @cached_property
    def needs_user(self) -> bool:
        """Whether a conversation without a user's message fails, or loses its tools or its calls."""
        start = [_sample("system")] if "system" in self.first_roles else []
        question, *rounds = self._loop()
        shown = self._try([*start, question, *rounds], _TOOLS), self._try([*start, *rounds], _TOOLS)
        loses = any(word in shown[0] and word not in shown[1] for word in ("SAMPLETOOL", "SAMPLEWORD", "SAMPLERESULT"))
        return loses or (bool(start) and not self._in_order("system")) or not self._in_order("assistant")

    @cached_property
    def takes_greeting(self) -> bool:
        """Whether the assistant may speak first. One template takes the first message for the user's."""
        question = _sample("user")
        greeted = self._try([question | {"role": "assistant"}, question], _TOOLS)
        return self._in_order("assistant", "user") and greeted != self._try([question, question], _TOOLS)

    @cached_property
    def shows_names(self) -> bool:
        return "SAMPLENAME" in self._try([_sample("user") | {"name": "SAMPLENAME"}], self.no_tools)

    @cached_property
    def commands(self) -> list[str]:
        """Words such as "/no_think", which the template obeys and removes from a message."""
        return list(dict.fromkeys(re.findall(r"""replace\(["'](/\w+)["']""", self._template.source)))

    @cached_property
    def reasoning(self) -> ReasoningFormat | None:
        source = self._template.source
        # A marker like harmony's <|end|> also ends the turns of models that never reason.
        formats = REASONING_FORMATS.values()
        return next((fmt for fmt in formats if fmt.open in source or (fmt.close in source and not fmt.reopens)), None)

    @cached_property
    def reasoning_field(self) -> str:
        """The field that holds an earlier message's reasoning."""
        for field in _REASONING_FIELDS:
            if re.search(r"(?<!')SAMPLETHOUGHT", self._replay(field, "")):
                return field
        if fmt := self.reasoning:
            before, found, _ = self._replay(INLINE, "").partition("SAMPLE-user")[2].partition("SAMPLETHOUGHT")
            if found and before.count(fmt.open) == 1:
                return INLINE
        return _REASONING_FIELDS[0]

    def with_reasoning(self, message: Message, field: str, thought: str, *, has_tools: bool = True) -> Message:
        content = message["content"]
        if field == "content":
            return message | {field: [{"type": "thinking", "thinking": thought}, {"type": "text", "text": content}]}
        if field == INLINE and (fmt := self.reasoning):
            mark, newlines = self._template.controls.mark, self._after_empty_reasoning
            # With tools SmolLM3 writes no newline inside the markers. If it sees one, it leaves its reasoning unclosed.
            pad = "" if has_tools else newlines[:1]
            block = mark(fmt.open) + pad + thought + pad + mark(fmt.close + fmt.after_close)
            return message | {"content": block + newlines + content}
        return message | {field: thought}

    @cached_property
    def keep_reasoning_switches(self) -> dict[str, Any]:
        return {name: value for name, value in _KEEP_REASONING.items() if name in self._template.source}

    @cached_property
    def has_thinking_switch(self) -> bool:
        return self._prompt(thinking=True) != self._prompt(thinking=False)

    @cached_property
    def opens_reasoning(self) -> bool:
        """Whether the prompt ends with the opening marker when thinking is on."""
        return self.reasoning is not None and self._prompt(thinking=True).rstrip().endswith(self.reasoning.open)

    @cached_property
    def after_reasoning(self) -> str:
        close = re.escape(self.reasoning.close if self.reasoning else "")
        replayed = re.search(rf"{close}(\n*)SAMPLETEXT", self._replay(self.reasoning_field, "SAMPLETEXT"))
        return replayed[1] if replayed else self._after_empty_reasoning

    @cached_property
    def _after_empty_reasoning(self) -> str:
        close = re.escape(self.reasoning.close if self.reasoning else "")
        found = re.search(rf"{close}(\n*)\Z", self._prompt(thinking=False))
        return found[1] if found else ""

    def writes_images(self, placeholder: str) -> bool:
        """Whether an image part is rendered as this marked text."""
        return self._template.controls.unmark(placeholder) in self._image_sample

    @cached_property
    def _image_sample(self) -> str:
        return self._try([{"role": "user", "content": [{"type": "image"}]}], self.no_tools)

    def _prompt(self, thinking: bool) -> str:
        return self._try([_sample("user")], self.no_tools, thinking_switches(thinking))

    def _replay(self, field: str, content: str) -> str:
        question, reply, result = self._loop(content=content)
        reply = self.with_reasoning(reply, field, "SAMPLETHOUGHT")
        return self._try([question, reply, result], _TOOLS, thinking_switches(True))

    def _with_schema(self, parameters: Schema) -> str:
        function = {"name": _NAME, "description": "SAMPLETOOL", "parameters": parameters}
        return self._try([_sample("user")], [{"type": "function", "function": function}])

    def _in_order(self, *roles: str) -> bool:
        messages = [{"role": role, "content": f"SAMPLE{index}"} for index, role in enumerate(roles)]
        found = re.findall(r"SAMPLE\d", self._try(messages, self.no_tools))
        return found == [message["content"] for message in messages]

    def _loop(self, **options: Any) -> list[Message]:
        return _loop(_ARGUMENTS if self.takes_object_args else json.dumps(_ARGUMENTS), **options)

    def _try_loop(self, messages: list[Message]) -> str:
        """Returns only what follows the question, since the tool description may contain example calls."""
        return self._try(messages, _TOOLS).partition("SAMPLE-user")[2]

    def _try(self, messages: list[Message], tools: list[Message] | None, variables: Message | None = None) -> str:
        with suppress(RequestError):
            return self._template.controls.unmark(self._template.render(messages, tools, variables))
        return ""


def _sample(role: str) -> Message:
    return {"role": role, "content": f"SAMPLE-{role}"}


def _loop(arguments: Any, count: int = 1, call_id: str = "sampleid", content: str | None = "") -> list[Message]:
    """Returns a tool loop: a question, `count` calls and their results."""
    ids = [f"{call_id}{index}" for index in range(count)]
    calls = [{"id": one, "type": "function", "function": {"name": _NAME, "arguments": arguments}} for one in ids]
    results = [{"role": "tool", "tool_call_id": one, "name": _NAME, "content": "SAMPLERESULT"} for one in ids]
    return [_sample("user"), {"role": "assistant", "content": content, "tool_calls": calls}, *results]


def _parses_sample(fmt: CallFormat, text: str) -> bool:
    if not fmt.triggers:
        before, brace, after = text.partition("{")
        # Such a word is the marker of an unknown format.
        text = "" if re.search(r"tool|call|function", before, re.IGNORECASE) else brace + after
    parser = ReplyParser(ParserConfig(calls=fmt, tools={_NAME: Tool(_PARAMETERS)}, repairs_markers=False))
    events = parser.feed(text.encode()) + parser.finish()
    with suppress(ValueError):
        arguments = json.loads(b"".join(event.data for event in events if event.kind == "arguments"))
        return arguments == _ARGUMENTS and [event.data for event in events if event.kind == "call"] == [_NAME.encode()]
    return False
