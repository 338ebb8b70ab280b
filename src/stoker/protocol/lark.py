"""Writes grammars in llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

ANYTHING = "(?s:.*)"
# Without a bound, a model that is unsure what to write next can write whitespace for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,4}"}
SPACE = r"[\x20\x0A\x0D\x09]{0,64}"  # enough for any indentation, where the model's own layout is kept
_FREE_JSON_OPTIONS = {"whitespace_pattern": SPACE.replace("{0", "{1"), "json_allow_general_unicode_escapes": True}


class Lark:
    """Collects a grammar's rules. Each method returns an expression that later rules can use.

    The lexer is greedy and never backs up, so two terminals that may come next should differ before one of them ends.
    """

    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        longest_first = sorted(controls, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self.length = 0  # of the rules so far

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, prefix: str = "rule", options: str = "") -> str:
        key = (prefix, body)
        if key not in self._names:
            self._names[key] = f"{prefix}_{len(self._names)}"
            self._lines.append(f"{self._names[key]}{options}: {body}")
            self.length += len(self._lines[-1])
        return self._names[key]

    def either(self, *options: str) -> str:
        return self.rule(" | ".join(option or '""' for option in dict.fromkeys(options)))

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""

    def marker(self, marker: str) -> str:
        """Like `text`, but the names of control tokens match those tokens."""
        pieces = filter(None, self._splitter.split(marker))
        return " ".join(f"<[{self._controls[one]}]>" if one in self._controls else self.text(one) for one in pieces)

    def is_plain(self, marker: str) -> bool:
        return not self._splitter.search(marker)

    def terminal(self, pattern: str, unless: list[str] | None = None) -> str:
        exclusions = "".join(f" & ~/{excluded}/" for excluded in unless or ())
        return self.rule(f"/{pattern}/{exclusions}", "TEXT")

    def text_through(
        self, marker: str, pattern: str = ANYTHING, unless: list[str] | None = None, *, lazy: bool = True
    ) -> str:
        """Matches text that fits `pattern`, and then `marker`. If `lazy`, the first marker ends the text."""
        plain = self._splitter.split(marker)[0]
        return self._ended(self.terminal(pattern + escape(plain), unless), marker.removeprefix(plain), lazy)

    def terminal_through(self, marker: str, terminal: str) -> str:
        """Like `text_through`, but the text is a named terminal."""
        plain = self._splitter.split(marker)[0]
        return self._ended(self.rule(f"{terminal} {self.text(plain)}", "TEXT"), marker.removeprefix(plain), True)

    def _ended(self, text: str, rest: str, lazy: bool) -> str:
        """`rest` is the marker's part from its first control token on. Such a token ends any text, lazy or not."""
        return self.rule(text, "lazy", "[lazy]") if lazy and not rest else f"{text} {self.marker(rest)}".rstrip()

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(limit_whitespace(schema))}")

    def free_json_object(self) -> str:
        """Matches any object. Unlike `json`, it allows deep indentation, and `\\u` escapes for any character."""
        return self.rule(f"%json {json.dumps({'type': 'object', 'x-guidance': _FREE_JSON_OPTIONS})}")


def escape(text: str) -> str:
    return re.sub(r"[^a-zA-Z0-9]", lambda match: f"\\x{{{ord(match[0]):x}}}", text)


def limit_whitespace(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns the schema with an option that allows at most 4 whitespace characters between JSON tokens."""
    return schema | {"x-guidance": _JSON_OPTIONS}
