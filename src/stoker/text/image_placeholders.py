"""The places of pictures in a conversation's text, which keep through any reshaping of its messages."""

import re
import secrets
from collections.abc import Callable, Sequence

from stoker.errors import RequestError
from stoker.text.capabilities import Message


class TextPlaceholders:
    """A slot's name is secret and lasts for one prompt, so no client can write one."""

    def __init__(self, placeholder: str) -> None:
        self.placeholder = placeholder  # the marked text that a template writes for an image part
        self._secret = secrets.token_hex(12)
        self._pattern = re.compile(rf"\[{self._secret}:(\d+)\]")

    def name(self, number: int | str) -> str:
        return f"[{self._secret}:{number}]"

    def render_as_parts(self, messages: list[Message], render: Callable[[list[Message]], str]) -> str:
        """The template is shown a user's placeholders as image parts, since it may space and trim text around those."""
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
        first, *rest = render(shown).split(self.placeholder)
        if len(rest) != len(numbers):
            raise _lost()
        return first + "".join(self.name(number) + text for number, text in zip(numbers, rest, strict=True))

    def fill(self, text: str, fillings: Sequence[str]) -> tuple[str, list[int]]:
        """Also the placeholders' numbers in the order of the text, where tool results may have changed places."""
        order = list(map(int, self._pattern.findall(text)))
        if sorted(order) != list(range(len(fillings))):
            raise _lost()
        return self._pattern.sub(lambda slot: fillings[int(slot[1])], text), order


def _lost() -> RequestError:
    message = "The chat template does not show each image of these messages once"
    return RequestError(message, param="messages", code="template_error")
