"""Reads a multipart/form-data body into the fields that a JSON body would have."""

import re
from typing import Annotated, Any, NamedTuple, cast

from msgspec import Meta

from stoker.api.body import BodyDecoder, CheckedLater
from stoker.checks import require_at_most
from stoker.errors import RequestError

FORM_TYPE = "multipart/form-data"
_MAX_PARTS = 64
_MAX_FIELD_BYTES = 1 << 16
_NESTED = re.compile(r"(\w+)\[(\w+)\]")

# The type of a file in a form's TypedDict. `form_file` reads the field.
FileField = CheckedLater[Annotated[str, Meta(extra_json_schema={"format": "binary"})]]


class FormFile(NamedTuple):
    name: str
    content: memoryview  # It is part of the body, which may be too large to copy.


class _Part:
    def __init__(self) -> None:
        self.disposition = b""
        self.start = self.end = 0
        self._header = b""

    def read_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header = data[start:end].lower()

    def read_header_value(self, data: bytes, start: int, end: int) -> None:
        if self._header == b"content-disposition":
            self.disposition += data[start:end]

    def read_content(self, _data: bytes, start: int, end: int) -> None:
        self.start, self.end = self.start or start, end


class FormDecoder(BodyDecoder):
    """Decodes a route's body that is a form. Its values are text, or files of up to `max_file_bytes`."""

    def __init__(self, body_type: type, max_file_bytes: int) -> None:
        super().__init__(body_type)
        self.max_file_bytes = max_file_bytes
        self.max_body_bytes = max_file_bytes + _MAX_FIELD_BYTES

    def parse(self, body: bytes | bytearray, content_type: str | None) -> dict[str, Any]:
        """A field named `outer[inner]` goes into a nested object, as OpenAI's SDKs intend."""
        from python_multipart.multipart import parse_options_header

        fields: dict[str, Any] = {}
        for part in _read_parts(body, content_type):
            content = memoryview(body)[part.start : part.end]
            options = parse_options_header(part.disposition)[1]
            name = options.get(b"name", b"")[:64].decode(errors="replace")
            filename = options.get(b"filename")
            require_at_most(len(content), _MAX_FIELD_BYTES if filename is None else self.max_file_bytes, name, "bytes")
            holder, key = fields, name
            if nested := _NESTED.fullmatch(name):
                holder, key = fields.setdefault(nested[1], {}), nested[2]
            if not isinstance(holder, dict) or key in holder:
                raise RequestError(f"The form has {name} more than once", param=name)
            if filename is None:
                holder[key] = str(content, errors="replace")
            else:
                holder[key] = FormFile(filename.decode(errors="replace"), content)
        return fields


def form_file(body: dict[str, Any], name: str) -> FormFile:
    if not isinstance(file := body[name], FormFile):
        raise RequestError(f"{name} must be a file with a name; with curl, write -F {name}=@PATH", param=name)
    return file


def _read_parts(body: bytes | bytearray, content_type: str | None) -> list[_Part]:
    """The parser gets the body in one piece, so that the positions which it reports are those in the body."""
    from python_multipart.exceptions import FormParserError
    from python_multipart.multipart import MultipartParser, parse_options_header

    kind, options = parse_options_header(content_type)
    if kind != FORM_TYPE.encode() or not options.get(b"boundary"):
        raise RequestError(f"The request body must be {FORM_TYPE}, with a boundary", code="invalid_form")
    parts: list[_Part] = []
    ended: list[bool] = []

    def begin_part() -> None:
        require_at_most(len(parts) + 1, _MAX_PARTS, "The form", "fields")
        parts.append(_Part())

    try:
        MultipartParser(
            options[b"boundary"],
            {
                "on_part_begin": begin_part,
                "on_header_field": lambda *piece: parts[-1].read_header_name(*piece),
                "on_header_value": lambda *piece: parts[-1].read_header_value(*piece),
                "on_part_data": lambda *piece: parts[-1].read_content(*piece),
                "on_end": lambda: ended.append(True),
            },
        ).write(cast(bytes, body))
    except FormParserError as error:
        raise RequestError(f"The request body is not a valid form: {error}", code="invalid_form") from None
    if not ended:
        raise RequestError("The form ends before its last boundary", code="invalid_form")
    return parts
