"""Turns a form's parts into the fields that a JSON body would have."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Annotated, Any, get_origin

import msgspec

from stoker.api.body import BodyDecoder, CheckedLater
from stoker.api.multipart import Form, Part
from stoker.checks import require_at_most
from stoker.errors import RequestError
from stoker.request_warnings import warn

_MAX_FIELD_BYTES = 1 << 16
_NESTED = re.compile(r"(\w+)\[(\w*)\]")

_Binary = Annotated[str, msgspec.Meta(extra_json_schema={"format": "binary"})]
FileField = CheckedLater[_Binary]  # The type of a file in a form's TypedDict. `form_file` reads the field.


class FormDecoder(BodyDecoder):
    """Decodes a route's body that is a form. Its values are text, or files of up to `max_file_bytes`."""

    def __init__(
        self, body_type: type, max_file_bytes: int, unsupported: Mapping[str, Any] = {}, ignored: Collection[str] = ()
    ) -> None:
        super().__init__(body_type, unsupported, ignored)
        self.max_file_bytes = max_file_bytes
        self.max_body_bytes = max_file_bytes + _MAX_FIELD_BYTES

    def parse(self, form: Form) -> dict[str, Any]:
        """As OpenAI's SDKs intend, `name[]` adds to a list, and `outer[inner]` goes into a nested object.

        A form has no null, so an empty field counts as absent.
        """
        fields: dict[str, Any] = {}
        for part in form.parts:
            name = part.name
            nested = _NESTED.fullmatch(name)
            outer, inner = nested.groups() if nested else (name, None)
            value = self._read_value(outer, part)
            if value == "":
                continue
            field = self.schema.fields.get(outer)
            if inner == "" or (field and get_origin(field.type) is list):
                if not isinstance(items := fields.setdefault(outer, []), list):
                    raise _repeated(name)
                items.append(value)
                continue
            holder, key = (fields.setdefault(outer, {}), inner) if inner else (fields, name)
            if not isinstance(holder, dict) or key in holder:
                raise _repeated(name)
            holder[key] = value
        return fields

    def _read_value(self, name: str, part: Part) -> Any:
        """A text field may be sent as a file, as curl's `-F prompt=@FILE` and the `files=` of requests do."""
        field = self.schema.fields.get(name)
        if name not in self._unsupported:  # An unsupported field is refused by name later, whatever its size.
            takes_file = field is None or field.outline == _Binary
            if takes_file and part.filename is not None:
                require_at_most(part.size, self.max_file_bytes, name, "bytes")
                return part
            if takes_file and field:
                raise _not_a_file(name)
            require_at_most(part.size, _MAX_FIELD_BYTES, name, "bytes")
        content = part.read(0, _MAX_FIELD_BYTES)
        text = str(content, "utf-8-sig", "replace")
        if "\ufffd" in text and "\ufffd".encode() not in content:
            warn("repaired_text", name, f"{name} is not UTF-8, so some of its bytes were replaced with U+FFFD")
        if field and field.type in (bool, int, float):
            with suppress(ValueError):  # The value stays text, and `decode` then refuses it.
                return msgspec.convert(text, bool, strict=False) if field.type is bool else field.type(text)
        return text


def form_file(body: dict[str, Any], name: str) -> Part:
    if not isinstance(file := body[name], Part):
        raise _not_a_file(name)
    return file


def _repeated(name: str) -> RequestError:
    return RequestError(f"The form has {name} more than once", param=name)


def _not_a_file(name: str) -> RequestError:
    return RequestError(f"{name} must be a file with a name; with curl, write -F {name}=@PATH", param=name)
