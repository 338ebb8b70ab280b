"""Text placeholders that hold the positions of images while messages are rewritten and rendered."""

import re
import secrets
from collections.abc import Callable, Sequence

from stoker.errors import RequestError
from stoker.text.template import Message


class TextPlaceholders:
    """Placeholders contain a secret that is new for each prompt, so a client cannot forge one."""

    def __init__(self, template_text: str) -> None:
        self.template_text = template_text  # the marked text that a template writes for an image part
        self._secret = secrets.token_hex(12)
        self._pattern = re.compile(rf"\[{self._secret}:(\d+)\]")

    def name(self, number: int | str) -> str:
        return f"[{self._secret}:{number}]"

    def texts_between(self, text: str) -> list[str]:
        return self._pattern.split(text)[::2]

    def render_as_parts(self, messages: list[Message], render: Callable[[list[Message]], str]) -> str:
        """Passes a user's placeholders as image parts, since a template may space or trim text around those."""
        numbers: list[str] = []
        shown = []
        for message in messages:
            content = message["content"]
            pieces = self._pattern.split(content) if message["role"] == "user" and isinstance(content, str) else []
            numbers += pieces[1::2]
            parts = [
                {"type": "image"} if index % 2 else {"type": "text", "text": piece}
                for index, piece in enumerate(pieces)
                if piece
            ]
            shown.append(message | {"content": parts} if len(pieces) > 1 else message)
        first, *rest = render(shown).split(self.template_text)
        if len(rest) != len(numbers):
            raise _mismatch()
        return first + "".join(self.name(number) + text for number, text in zip(numbers, rest, strict=True))

    def fill(self, text: str, texts: Sequence[str]) -> tuple[str, list[int]]:
        """Replaces each placeholder. Also returns the images' order, which sorting tool results may change."""
        order = list(map(int, self._pattern.findall(text)))
        if sorted(order) != list(range(len(texts))):
            raise _mismatch()
        return self._pattern.sub(lambda match: texts[int(match[1])], text), order


def _mismatch() -> RequestError:
    message = "The chat template does not render each image exactly once"
    return RequestError(message, param="messages", code="template_error")
