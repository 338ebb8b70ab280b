"""A custom tool's raw input, out of the JSON arguments that the model writes for it."""

import json
import re
from contextlib import suppress

from stoker.api.openai.responses.tools import CUSTOM_ARGUMENT

_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_ARGUMENT}"\s*:\s*"')
# Whole characters only: half of a surrogate pair waits to see what follows it.
_CHARACTERS = re.compile(
    r"""(?: [^"\\]
          | \\[^u]
          | \\u(?![dD][89abAB]).{4}
          | \\u[dD][89abAB].{2} (?: \\u[dD][c-fC-F].{2} | (?= [^\\] | \\[^u] | \\u[^dD] | \\u[dD][^c-fC-F] ) )
        )*+""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r'(?:\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))+')


class CustomInput:
    def __init__(self) -> None:
        self._unread = ""
        self._opened = False

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if not self._opened and (opening := _OPENING.match(self._unread)):
            self._opened, self._unread = True, self._unread[opening.end() :]
        if not self._opened or not (whole := _CHARACTERS.match(self._unread)):
            return ""
        self._unread = self._unread[whole.end() :]
        return _without_surrogates(_ESCAPE.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), whole[0]))

    def finish(self) -> str:
        """Arguments of another shape give their only text, or else themselves."""
        if self._opened:
            return ""
        with suppress(ValueError, RecursionError):
            value = json.loads(self._unread)
            if isinstance(value, dict):
                value = next(iter(value.values())) if len(value) == 1 else value.get(CUSTOM_ARGUMENT)
            if isinstance(value, str):
                return _without_surrogates(value)
        return self._unread


def _without_surrogates(text: str) -> str:
    return re.sub("[\ud800-\udfff]", "\ufffd", text)
