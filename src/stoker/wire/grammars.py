"""What both sides of the wire agree on about grammars."""

from typing import Any

# Without a bound, a model that is unsure what to write next can write whitespace for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,4}"}


def bounded(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema, with llguidance's options for at most 4 whitespace characters between JSON tokens."""
    return schema | {"x-guidance": _JSON_OPTIONS}
