"""How each model family writes reasoning and tool calls. The parser and the grammars both follow these tables.

Markers have the whitespace of the family's template. A grammar requires it exactly; the parser accepts any.
"""

# ruff: noqa: RUF001

import re
from collections.abc import Iterator
from functools import cache, cached_property

from msgspec import Struct
from msgspec.structs import replace


class ReasoningFormat(Struct, frozen=True):
    open: str
    close: str
    after_close: str = ""  # always follows `close`
    content_prefix: str = ""  # always precedes content
    ignored: tuple[str, ...] = ()  # markers that are dropped from content
    reopens: bool = False  # reasoning may open again after content

    def markers(self) -> tuple[str, ...]:
        return self.open, self.close, self.after_close, self.content_prefix, *self.ignored


class ToolName(Struct, frozen=True):
    """Stands for the tool's name in a call's header."""


class Filler(Struct, frozen=True):
    """Variable text in a header. A grammar allows `pattern` there; the parser skips it unless it is the id."""

    pattern: str
    is_id: bool = False


class JsonObject(Struct, frozen=True):
    """Arguments as a JSON object."""


class Envelope(Struct, frozen=True):
    """One JSON object that holds the name, and the arguments under `key`."""

    key: str = "arguments"


class Tags(Struct, frozen=True):
    """Each argument is `key` KEY `value` VALUE `end`. Strings are bare, so types come from the schema."""

    key: str
    value: str
    end: str
    json_value: str = ""  # replaces `value` before a non-string, in some formats
    pad: str = ""  # on both sides of VALUE
    short_value: str = ""  # what is left of `value` when a model omits its second half


class Quoted(Struct, frozen=True):
    """Like JSON, but keys are bare and strings lie unescaped between two `quote`."""

    quote: str


class Keywords(Struct, frozen=True):
    """Python's keyword arguments, as in `a=1, b='c'`. A value is a Python literal or JSON."""


Header = tuple[str | ToolName | Filler, ...]


class CallFormat(Struct, frozen=True, dict=True):
    """Calls are `start` CALL (`separator` CALL)* `end`, and a CALL is one of `headers`, the arguments, and `tail`."""

    headers: tuple[Header, ...]
    arguments: JsonObject | Envelope | Tags | Quoted | Keywords = JsonObject()
    tail: str = ""
    start: str = ""
    separator: str = ""
    end: str = ""
    parallel: bool = True
    cue: str = ""  # identifies the family's templates that list tools, but neither render calls nor show an example

    @cached_property
    def triggers(self) -> tuple[str, ...]:
        """The markers that can start a call. Without any, a call is recognized only at the start of a reply."""
        openings = [self.start] if self.start else [head[0] for head in self.headers if head]
        texts = [text for text in openings if isinstance(text, str)]
        return tuple(dict.fromkeys("".join(text.partition(marker_parts(text)[0])[:2]) for text in texts))

    @cached_property
    def unopened(self) -> "CallFormat | None":
        """This format without its trigger, which a model may omit. It is None unless there is exactly one trigger."""
        if len(self.triggers) != 1:
            return None
        if self.start:
            return replace(self, start=self.start.removeprefix(self.triggers[0]).strip())
        first, *rest = self.headers[0]
        first = str(first).removeprefix(self.triggers[0]).lstrip()
        return replace(self, headers=((first, *rest) if first else tuple(rest),), parallel=False)

    @cached_property
    def header_triggers(self) -> tuple[str, ...]:
        """The markers that can start a call's header, with or without the trigger."""
        return self.triggers + (self.unopened.triggers if self.unopened else ())

    @property
    def has_name_tag(self) -> bool:
        """Whether the name is in a tag such as `<function=`. A grammar can then find a call that lacks its trigger."""
        return isinstance(self.arguments, Tags) and not self.start and len(self.header_triggers) > 1

    def markers(self) -> Iterator[str]:
        yield from (self.start, self.tail, self.end)
        yield from (part for head in self.headers for part in head if isinstance(part, str))
        if isinstance(tags := self.arguments, Tags):
            yield from (tags.key, tags.value, tags.json_value, tags.end)
        elif isinstance(self.arguments, Quoted):
            yield self.arguments.quote


@cache
def marker_parts(marker: str) -> tuple[str, ...]:
    """Splits a marker wherever a model may put whitespace."""
    return tuple(filter(None, re.split(r"\s+|(?<=[>\]])(?=[<\[])", marker)))


REASONING_FORMATS = {
    "harmony": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        after_close="<|start|>assistant",
        content_prefix="<|channel|>final<|message|>",
        ignored=(
            "<|end|>",
            "<|start|>assistant",
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        reopens=True,
    ),
    "gemma": ReasoningFormat("<|channel>thought", "<channel|>", reopens=True),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "think": ReasoningFormat("<think>", "</think>"),
}

NAME = ToolName()

CALL_FORMATS = {
    "hermes": CallFormat((("<tool_call>\n",),), Envelope(), "\n</tool_call>", separator="\n"),
    "smollm2": CallFormat(((),), Envelope(), start="<tool_call>[", separator=", ", end="]</tool_call>"),
    "qwen-xml": CallFormat(
        (("<tool_call>\n<function=", NAME, ">\n"),),
        Tags("<parameter=", ">", "</parameter>\n", pad="\n"),
        "</function>\n</tool_call>",
        separator="\n",
    ),
    "glm-4.5": CallFormat(
        (("<tool_call>", NAME, "\n"),),
        Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n", short_value="</arg_key>\n"),
        "</tool_call>",
        separator="\n",
    ),
    "glm-4.7": CallFormat(
        (("<tool_call>", NAME),),
        Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>", short_value="</arg_key>"),
        "</tool_call>",
    ),
    "mistral-nemo": CallFormat(((),), Envelope(), start="[TOOL_CALLS][", separator=", ", end="]"),
    "mistral-small": CallFormat((("[TOOL_CALLS]", NAME, "[CALL_ID]", Filler("[a-zA-Z0-9]{9}", True), "[ARGS]"),)),
    "ministral": CallFormat((("[TOOL_CALLS]", NAME, "[ARGS]"),)),
    "deepseek-r1": CallFormat(
        (("<｜tool▁call▁begin｜>function<｜tool▁sep｜>", NAME, "\n```json\n"),),
        tail="\n```<｜tool▁call▁end｜>",
        separator="\n",
        start="<｜tool▁calls▁begin｜>",
        end="<｜tool▁calls▁end｜>",
    ),
    "deepseek-v3.1": CallFormat(
        (("<｜tool▁call▁begin｜>", NAME, "<｜tool▁sep｜>"),),
        tail="<｜tool▁call▁end｜>",
        start="<｜tool▁calls▁begin｜>",
        end="<｜tool▁calls▁end｜>",
    ),
    "deepseek-v4": CallFormat(
        (('<｜DSML｜invoke name="', NAME, '">\n'),),
        Tags(
            '<｜DSML｜parameter name="',
            '" string="true">',
            "</｜DSML｜parameter>\n",
            '" string="false">',
            short_value='">',
        ),
        "</｜DSML｜invoke>\n",
        start="<｜DSML｜tool_calls>\n",
        end="</｜DSML｜tool_calls>",
    ),
    "kimi": CallFormat(
        (("<|tool_call_begin|>functions.", NAME, ":", Filler("[0-9]{1,4}"), "<|tool_call_argument_begin|>"),),
        tail="<|tool_call_end|>",
        start="<|tool_calls_section_begin|>",
        end="<|tool_calls_section_end|>",
    ),
    "gemma": CallFormat((("<|tool_call>call:", NAME),), Quoted('<|"|>'), "<tool_call|>"),
    "harmony": CallFormat(
        (
            ("<|channel|>commentary to=functions.", NAME, " <|constrain|>json<|message|>"),
            ("<|channel|>commentary to=functions.", NAME, Filler(" json"), "<|message|>"),
            ("<|channel|>analysis to=functions.", NAME, Filler(" json"), "<|message|>"),
            (" to=functions.", NAME, "<|channel|>", Filler("commentary json"), "<|message|>"),
        ),
        parallel=False,
    ),
    "granite-3": CallFormat(((),), Envelope(), start="<|tool_call|>[", separator=", ", end="]", cue="<|tool_call|>"),
    "lfm2": CallFormat(
        ((NAME, "("),),
        Keywords(),
        ")",
        start="<|tool_call_start|>[",
        separator=", ",
        end="]<|tool_call_end|>",
        cue="List of tools: ",
    ),
    "llama": CallFormat(((),), Envelope("parameters"), parallel=False),
}
