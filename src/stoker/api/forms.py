"""Reads a multipart/form-data body into the fields that a JSON body would have."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, cast, get_origin

import msgspec

from stoker.api.body import BodyDecoder, CheckedLater
from stoker.checks import require_at_most
from stoker.errors import RequestError
from stoker.request_warnings import warn

FORM_TYPE = "multipart/form-data"
_MAX_PARTS = 64
_MAX_FIELD_BYTES = 1 << 16
_NESTED = re.compile(r"(\w+)\[(\w*)\]")

_Binary = Annotated[str, msgspec.Meta(extra_json_schema={"format": "binary"})]
FileField = CheckedLater[_Binary]  # The type of a file in a form's TypedDict. `form_file` reads the field.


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

    def __init__(
        self, body_type: type, max_file_bytes: int, unsupported: Mapping[str, Any] = {}, ignored: Collection[str] = ()
    ) -> None:
        super().__init__(body_type, unsupported, ignored)
        self.max_file_bytes = max_file_bytes
        self.max_body_bytes = max_file_bytes + _MAX_FIELD_BYTES

    def parse(self, body: bytes | bytearray, content_type: str | None) -> dict[str, Any]:
        """As OpenAI's SDKs intend, `name[]` adds to a list, and `outer[inner]` goes into a nested object.

        A form has no null, so an empty field counts as absent.
        """
        from python_multipart.multipart import parse_options_header

        fields: dict[str, Any] = {}
        for part in _read_parts(body, content_type):
            options = parse_options_header(part.disposition)[1]
            name = options.get(b"name", b"")[:64].decode(errors="replace")
            nested = _NESTED.fullmatch(name)
            outer, inner = nested.groups() if nested else (name, None)
            value = self._read_value(outer, memoryview(body)[part.start : part.end], options.get(b"filename"))
            if value == "":
                continue
            field = self.schema.fields.get(outer)
            if inner == "" or (field and get_origin(field.type) is list):
                holder, key = fields.setdefault(outer, []), None
            else:
                holder, key = (fields.setdefault(outer, {}), inner) if inner else (fields, name)
            if key is None and isinstance(holder, list):
                holder.append(value)
            elif key is not None and isinstance(holder, dict) and key not in holder:
                holder[key] = value
            else:
                raise RequestError(f"The form has {name} more than once", param=name)
        return fields

    def _read_value(self, name: str, content: memoryview, filename: bytes | None) -> Any:
        """A text field may have a file's name too, as with curl's `-F prompt=@FILE` or with `files=` in requests."""
        field = self.schema.fields.get(name)
        if name in self._unsupported:  # It is refused for its name, and not for its size.
            content = content[:_MAX_FIELD_BYTES]
        elif field is None or field.outline == _Binary:
            if filename is not None:
                require_at_most(len(content), self.max_file_bytes, name, "bytes")
                return FormFile(filename.decode(errors="replace"), content)
            if field:
                raise _not_a_file(name)
        require_at_most(len(content), _MAX_FIELD_BYTES, name, "bytes")
        text = str(content, "utf-8-sig", "replace")
        if "\ufffd" in text and "\ufffd".encode() not in bytes(content):
            warn("repaired_text", name, f"{name} is not UTF-8, so some of its bytes were replaced with U+FFFD")
        if field and field.type in (bool, int, float):
            with suppress(ValueError):  # `decode` refuses the text.
                return msgspec.convert(text, bool, strict=False) if field.type is bool else field.type(text)
        return text


def form_file(body: dict[str, Any], name: str) -> FormFile:
    if not isinstance(file := body[name], FormFile):
        raise _not_a_file(name)
    return file


def _not_a_file(name: str) -> RequestError:
    return RequestError(f"{name} must be a file with a name; with curl, write -F {name}=@PATH", param=name)


def split_at_boundaries(body: bytes | bytearray, content_type: str | None) -> list[memoryview]:
    """Returns the body without a form's boundaries, which a client draws anew each time that it sends the form."""
    view, start = memoryview(body), 0
    pieces: list[memoryview] = []
    if boundary := _boundary(content_type):
        # A body with more pieces is refused when it is parsed.
        while len(pieces) <= _MAX_PARTS and (end := body.find(b"--" + boundary, start)) >= 0:
            pieces.append(view[start:end])
            start = end + 2 + len(boundary)
    return [*pieces, view[start:]]


def _boundary(content_type: str | None) -> bytes | None:
    from python_multipart.multipart import parse_options_header

    kind, options = parse_options_header(content_type)
    return options.get(b"boundary") if kind.lower() == FORM_TYPE.encode() else None


def _read_parts(body: bytes | bytearray, content_type: str | None) -> list[_Part]:
    """The parser gets the body in one piece, so that the positions which it reports are those in the body."""
    from python_multipart.exceptions import FormParserError
    from python_multipart.multipart import MultipartParser

    if not (boundary := _boundary(content_type)):
        raise RequestError(f"The request body must be {FORM_TYPE}, with a boundary", code="invalid_form")
    parts: list[_Part] = []
    ended: list[bool] = []

    def begin_part() -> None:
        require_at_most(len(parts) + 1, _MAX_PARTS, "The form", "fields")
        parts.append(_Part())

    try:
        MultipartParser(
            boundary,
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
