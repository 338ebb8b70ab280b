"""The body decoder, with types of its own and no server."""

import json
from typing import Annotated, Literal, Required, TypedDict

import pytest

from stoker.api import body
from stoker.api.body import Absent, Alias, BodyDecoder, CheckedLater, DefaultType, Whole, parse_json
from stoker.errors import RequestError
from stoker.generation.request.types import Count
from stoker.request_warnings import collect_warnings


class Text(TypedDict):
    type: Literal["text"]
    text: str


class Call(TypedDict):
    type: Literal["call"]
    name: str


class Options(TypedDict, total=False):
    seed: Annotated[Count, Absent((-1,))]


class Body(TypedDict, total=False):
    parts: Required[str | list[Annotated[Text | Whole[Call], DefaultType(lambda _part: "text")]]]
    limit: Count
    maximum: Annotated[int, Alias("limit")]
    cap: Annotated[int, Alias("limit", overrides=True)]
    options: Options
    later: CheckedLater[Count]


DECODER = BodyDecoder(Body, {"beam": (1,), "options.mirostat": (0,), "limit": ()}, {"user"})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"parts": [{"text": "a"}]}, {"parts": [{"type": "text", "text": "a"}]}),
        ({"parts": [{"type": "call", "name": "f", "x": None}]}, {"parts": [{"type": "call", "name": "f", "x": None}]}),
        ({"maximum": 2}, {"limit": 2}),
        ({"limit": 2, "maximum": 2, "beam": 1}, {"limit": 2}),
        ({"limit": 2, "cap": 3}, {"limit": 3}),
        ({"options": {"seed": -1}}, {"options": {}}),
        ({"options": {"seed": None}}, {"options": {}}),
        ({"later": "owl"}, {"later": "owl"}),
    ],
)
def test_good_bodies(fields, expected):
    decoded = DECODER.decode({"parts": "a"} | fields)
    assert {name: decoded[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"parts": 7}, "parts", "invalid_value"),
        ({"parts": [{"text": "a"}, {}]}, "parts[1].text", "invalid_value"),
        ({"parts": [{"type": "call", "name": 7}]}, "parts[0]", "invalid_value"),
        ({"parts": [{"type": "audio"}]}, "parts[0].type", "unsupported_parameter"),
        ({"maximum": -1}, "maximum", "invalid_value"),
        ({"limit": 1, "maximum": 2}, "maximum", "invalid_value"),
        ({"options": {"seed": -2}}, "options.seed", "invalid_value"),
        ({"beam": 2}, "beam", "unsupported_parameter"),
        ({"options": {"mirostat": 2}}, "options.mirostat", "unsupported_parameter"),
    ],
)
def test_an_error_names_the_field(fields, param, code):
    with pytest.raises(RequestError) as error:
        DECODER.decode(parse_json(json.dumps({"parts": "a"} | fields).encode()))
    assert (error.value.param, error.value.code) == (param, code)


def test_a_null_required_field_is_missing():
    with pytest.raises(RequestError) as error:
        DECODER.decode(parse_json(b'{"parts": null}'))
    assert (error.value.param, error.value.code) == ("parts", "missing_required_parameter")


@pytest.mark.parametrize("inner", [b"1", b"NaN"])
def test_the_nesting_limit_is_exact_with_either_parser(inner):
    def nested(depth):
        return b'{"a":' + b"[" * depth + inner + b"]" * depth + b"}"

    parse_json(nested(body.MAX_NESTING))
    with pytest.raises(RequestError, match="nested too deeply"):
        parse_json(nested(body.MAX_NESTING + 1))


def test_unknown_fields_are_dropped_with_a_warning():
    fields = {"parts": "a", "owl": 1, "\ud83e": 1, "user": "u", "beam": 1, "options": {"tern": 1}}
    with collect_warnings() as warnings:
        assert DECODER.decode(fields).keys() == {"parts", "user", "options"}
    assert [warning.param for warning in warnings] == ["owl", "\ufffd", "options.tern"]
