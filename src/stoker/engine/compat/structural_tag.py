"""Translates XGrammar's structural tags to Lark. A form that Lark cannot express raises ValueError."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from stoker.protocol.lark import ANYTHING, Lark


class _Form(msgspec.Struct, tag_field="type", forbid_unknown_fields=True):
    pass


class _Constant(_Form, tag="const_string"):
    value: str


class _Json(_Form, tag="json_schema"):
    json_schema: dict[str, Any] | bool
    style: Literal["json"] = "json"


class _Regex(_Form, tag="regex"):
    pattern: str


class _AnyText(_Form, tag="any_text"):
    excludes: tuple[()] = ()


class _Sequence(_Form, tag="sequence"):
    elements: "list[_AnyForm]"


class _Or(_Form, tag="or"):
    elements: "list[_AnyForm]"


class _Tag(_Form, tag="tag"):
    begin: str
    content: "_AnyForm"
    end: str


class _Triggered(_Form, tag="triggered_tags"):
    """Free text, in which a trigger commits to one of the tags that begin with it."""

    triggers: list[str]
    tags: list[_Tag]
    at_least_one: bool = False
    stop_after_first: bool = False
    excludes: tuple[()] = ()


class _Separated(_Form, tag="tags_with_separator"):
    tags: list[_Tag]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


_AnyForm = _Constant | _Json | _Regex | _AnyText | _Sequence | _Or | _Tag | _Triggered | _Separated


class _Structure(msgspec.Struct):
    begin: str
    schema: dict[str, Any] | bool
    end: str


class _Root(msgspec.Struct):
    """`structures` and `triggers` are the older way to write `triggered_tags`."""

    format: _AnyForm | None = None
    structures: list[_Structure] = []
    triggers: list[str] = []


def tag_grammar(text: str, controls: Mapping[str, int]) -> str:
    root = msgspec.json.decode(text, type=_Root)
    older = [_Tag(one.begin, _Json(one.schema), one.end) for one in root.structures]
    writer = _TagWriter(controls)
    return writer.source(writer.form(root.format or _Triggered(root.triggers, older), last=True))


class _TagWriter(Lark):
    def form(self, form: _AnyForm, *, last: bool = False) -> str:
        """Free text is allowed only where its tag or the reply ends it. `last` says that the reply ends here."""
        match form:
            case _Constant(value):
                return self._literal(value)
            case _Json(schema):
                return self.json({} if schema is True else schema or {"not": {}})
            case _Regex(pattern):
                escaped = re.sub(r"\\.|[/\n]", lambda m: {"/": r"\/", "\n": r"\n"}.get(m[0], m[0]), pattern)
                return f"/{escaped.removeprefix('^').removesuffix('$')}/"
            case _Sequence(parts):
                return self.rule(" ".join(self.form(part, last=last and part is parts[-1]) for part in parts))
            case _Or(parts):
                return self._either([self.form(part, last=last) for part in parts])
            case _Tag(begin):
                return f"({self._literal(begin)} {self._body(form)})"
            case _Separated(tags, separator, at_least_one, stop_after_first):
                one = self._either([self.form(tag) for tag in tags])
                more = "" if stop_after_first else f"({self._literal(separator)} {one})*"
                return f"({one} {more}){'' if at_least_one else '?'}"
            case _AnyText() if last:
                return self.terminal(ANYTHING)
            case _Triggered() if last:
                return self._triggered(form)
        raise ValueError(f"{form.__struct_config__.tag} is supported only at the end of the format")

    def _triggered(self, form: _Triggered) -> str:
        openings = {trigger: self._text_up_to(trigger) for trigger in form.triggers}
        calls = []
        for tag in form.tags:
            trigger = next((one for one in openings if tag.begin.startswith(one)), "")
            if not trigger:
                raise ValueError("each tag must begin with one of the triggers")
            calls.append(f"{openings[trigger]} {self._literal(tag.begin[len(trigger) :])} {self._body(tag)}")
        call = self._either(calls)
        first = self._either([self.form(tag) for tag in form.tags]) if form.at_least_one else ""
        text = self.terminal(ANYTHING)
        return (first or f"({call} | {text})") if form.stop_after_first else f"({first} {call}* {text})"

    def _body(self, tag: _Tag) -> str:
        if isinstance(tag.content, _AnyText):
            return self._text_up_to(tag.end)
        return f"{self.form(tag.content)} {self._literal(tag.end)}"

    def _text_up_to(self, marker: str) -> str:
        if not marker:
            raise ValueError("free text needs a trigger or an end that is not empty")
        return self.text_through(marker)

    def _literal(self, text: str) -> str:
        return self.marker(text) or '""'

    def _either(self, options: list[str]) -> str:
        if not options:
            raise ValueError("a list of elements or tags is empty")
        return self.either(*options)
