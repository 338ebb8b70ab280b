"""The schemas that pydantic and zod write are served, and a warning names each keyword that is not enforced."""

import enum
import json
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal
from unittest.mock import Mock

import msgspec
import pydantic
import pytest

from stoker import RequestError
from stoker.generation.input.grammars.schemas import extract
from stoker.generation.request.constraints import take_constraint
from stoker.generation.request.types import Constraint
from stoker.request_warnings import collect_warnings
from tests.generation.matchers import allows, checker, random_replies
from tests.text.families import family, tool

MODEL = "llama"  # It has no reasoning, so the schema is the whole grammar.
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel):
    kind: Literal["branch"]
    child: "Annotated[Leaf | Branch, pydantic.Field(discriminator='kind', deprecated=True)]"


class Empty(pydantic.BaseModel):
    pass


def written(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def listing(*keys, **more):
    return {"properties": dict.fromkeys(keys, INTEGER), **more}


def strictly(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}}


def check(good, bad, **options):
    """Returns the warnings."""
    with collect_warnings() as warnings:
        allowed = checker(family(MODEL), **options)
    assert [value for value in good + bad if allowed(json.dumps(value, ensure_ascii=False))] == good
    return warnings


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (written(Path), ["a/b"], [1]),
        (written(bytes), ["x"], [1]),
        (written(pydantic.SecretStr), ["x"], [1]),
        (written(pydantic.UUID4), [str(uuid.UUID(int=7, version=4))], [str(uuid.UUID(int=7, version=1))]),
        (written(pydantic.Base64Str), ["YQ=="], ["YQ"]),
        (written(set[bool]), [[], [False, True]], [[True, True]]),
        (written(set[Colour]), [["blue", "red"]], [["red", "red"]]),
        (written(dict[Literal["a", "b"], int]), [{"b": 1}, {"a": 1, "b": 2}], [{"c": 1}, {"a": "x"}]),
        (written(dict[Colour, Leaf]), [{"red": {}}], [{"green": {}}, {"red": {"x": 1}}]),
        (written(dict[uuid.UUID, int]), [{str(uuid.UUID(int=7)): 1}], [{"a": 1}]),
        (written(dict[pydantic.constr(min_length=2), int]), [{"ab": 1}], [{"a": 1}]),
        (written(Branch), [{"kind": "branch", "child": {"kind": "leaf"}}], [{"kind": "branch", "child": {}}]),
        ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, [{"a": 1}], [{"a": ""}]),
        ({"propertyNames": STRING | {"pattern": "^x_"}}, [{"x_a": 1}], [{"a": 1}]),
        (STRING | {"format": "nanoid", "pattern": "^[a-z]{2}$"}, ["ab"], ["abc"]),
        (STRING | {"pattern": r"^(?=.*\d)(?=.*[a-z]).{3,}$"}, ["a1b"], ["abc", "123", "a1"]),
        (STRING | {"pattern": r"^{a}[[\]][^]$"}, ["{a}[\n"], ["a[x"]),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, [1.5], [""]),
        ({"anyOf": [{"not": {}}, INTEGER]}, [1], [""]),
        (INTEGER | {"nullable": True, "format": "int32", "uniqueItems": True, "x-order": 1}, [1, None], [""]),
        ({"type": "array", "uniqueItems": False, "unevaluatedItems": INTEGER, "if": STRING}, [[1, 1]], [[""]]),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, [1], [2]),
        (INTEGER | {"$defs": {"unused": {"not": INTEGER}}}, [1], [""]),
        (listing("format", "not", "title", required=["not"]), [{"format": 1, "not": 1}], [{"not": 1, "title": ""}]),
        ({"const": {"title": 1, "not": {}}}, [{"title": 1, "not": {}}], [{}]),
    ],
)
def test_annotations_and_translated_keywords_pass_even_if_strict(schema, good, bad):
    assert check(good, bad, **strictly(schema)) == []


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "bad"),
    [
        ("uniqueItems", written(set[int]), [1, 2], [""]),
        ("uniqueItems", written(set[Literal[1, 2, 3, 4, 5]]), [5, 1], [1] * 6),
        ("pattern", STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"}, "-1.5", "x"),
        ("pattern", STRING | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@.*$"}, "a@b.c", "A@b.c"),
        ("pattern", STRING | {"pattern": r"^\b(a|b)\1(?<!c)$"}, "aa", "ca"),
        ("pattern", STRING | {"pattern": "^(?=a)b|c"}, "c", "d"),
        ("pattern", STRING | {"pattern": r"^[\uD800-\uDFFF]", "maxLength": 1}, "🦉", "ab"),
        ("maximum", {"type": "number", "minimum": 0, "maximum": 3.4e38}, 1.5, -1),
        ("oneOf", {"oneOf": [STRING | {"minLength": 2}, STRING | {"maxLength": 4}]}, "a", 1),
        ("not", INTEGER | {"not": {"const": 3}}, 1, ""),
        ("contains", {"type": "array", "contains": INTEGER}, [1], []),
        ("if", INTEGER | {"if": {"minimum": 5}, "then": {"multipleOf": 2}}, 1, ""),
        ("dependentRequired", listing("a", "b", dependentRequired={"a": ["b"]}), {"b": 1}, {"c": 1}),
        ("propertyNames", {"type": "object", "propertyNames": {"format": "date"}}, {"2020-01-01": 1}, 1),
        ("patternProperties", listing("c", patternProperties={"a": INTEGER, "b": STRING}), {"a": 1}, {"c": ""}),
        ("maxProperties", listing("a", "b", "c", maxProperties=2), {"a": 1}, {"d": 1}),
    ],
)
def test_the_rest_is_enforced_with_a_warning_unless_strict(keyword, schema, good, bad):
    whole = {"$schema": "http://json-schema.org/draft-07/schema#", "properties": {"x": schema}}
    fault = f"{keyword!r} at #/properties/x"
    (warning,) = check([{"x": good}], [{"x": bad}], json_schema=whole)
    assert (warning.code, warning.param, fault in warning.message) == ("unenforced_constraint", "json_schema", True)
    for options in (strictly(whole), {"tools": [tool("f", True, x=schema)]}):
        with pytest.raises(RequestError, match=re.escape(fault)):
            family(MODEL).params(**options)


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("format", written(pydantic.IPvAnyAddress)),
        ("contentSchema", written(pydantic.Json[int])),
        ("minProperties", {"type": "object", "minProperties": 2}),
    ],
)
def test_what_is_only_described_warns_and_never_refuses(keyword, schema):
    (warning,) = check([], [1], **strictly(schema))
    assert f"{keyword!r} at #" in warning.message


@pytest.mark.parametrize(
    "schema",
    [
        {"pattern": "^(?=a)(b"},
        {"pattern": "(?=a"},
        {"pattern": "[z-a]"},
        {"$ref": "#/$defs/none"},
        {"minLength": "2"},
        {"type": "text"},
        {"anyOf": 3},
    ],
)
def test_an_invalid_schema_is_refused_without_strict(schema):
    with pytest.raises(RequestError, match="at #/properties/x"):
        family(MODEL).params(json_schema={"properties": {"y": written(set[int]), "x": schema}})


A, B, AB, OTHER = {"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {"a": 1, "z": 1}
BASE = {"$ref": "#/$defs/base"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (listing("a"), [A, {}], [OTHER]),
        (written(Empty), [{}], [A]),
        ({"type": "object"}, [OTHER], []),
        (listing("a", additionalProperties=True), [OTHER], []),
        (listing("a", required=["b"]), [AB], [A, AB | OTHER]),
        (listing("a", patternProperties={"^b": INTEGER}), [AB], [OTHER]),
        (listing("a", required=["a"], minProperties=2), [OTHER], [A]),
        ({"items": {"additionalProperties": BASE}}, [[{"k": A}]], [[{"k": OTHER}]]),
        ({"prefixItems": [listing("a"), listing("b")]}, [[A, B]], [[B, B]]),
        ({"anyOf": [BASE, listing("b")]}, [A, B], [AB]),
        ({"allOf": [BASE, listing("b", required=["b"])]}, [AB], [A, AB | OTHER, {"a": "", "b": 1}]),
        (BASE | listing("b"), [AB], [OTHER]),
        (listing("a", anyOf=[{"required": ["b"]}, {"required": ["a"]}]), [A, B], [OTHER]),
        ({"allOf": [{"properties": {"p": listing(key)}} for key in "ab"]}, [{"p": AB}], [{"p": OTHER}]),
        ({"allOf": [listing("a"), {"patternProperties": {"^b": INTEGER}}]}, [AB], []),
        ({"properties": {"next": {"$ref": "#"}}}, [{"next": {"next": {}}}], [{"next": A}]),
    ],
)
def test_only_listed_keys_are_written(schema, good, bad):
    given = schema | {"$defs": {"base": listing("a")}}
    before = json.dumps(given)
    check(good, bad, **strictly(given))
    assert json.dumps(given) == before


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma"])
def test_a_forced_tool_is_enforced_as_far_as_it_can_be(name):
    model = family(name)
    forced = tool("f", tags=written(set[int]), inner=listing("a", type="object"), id=STRING | {"pattern": "^a$"})
    with collect_warnings() as warnings:
        replies = list(random_replies(model, name, tools=[forced], tool_choice="required", parallel_tool_calls=False))
    faults = ["'uniqueItems' at #/properties/tags"] + ["'pattern' at #/properties/id"] * (name != "hermes")
    assert [one.message for one in warnings] == [f"In tool 'f', {fault} is not fully enforced" for fault in faults]
    for reply in replies:
        arguments = reply.tool_calls[0].arguments
        assert set(arguments) == {"tags", "inner", "id"}
        assert set(arguments["inner"]) <= {"a"}


def test_a_forced_tool_with_an_invalid_schema_takes_any_arguments_with_a_warning():
    broken = tool("f", x={"$ref": "#/$defs/none"})
    with collect_warnings() as warnings:
        assert allows(family(MODEL), '{"name": "f", "parameters": {"y": 1}}', tools=[broken], tool_choice="required")
    assert ["'$ref' at #/properties/x" in one.message for one in warnings] == [True]


def test_strict_is_read_from_both_shapes_and_is_absent_from_stored_constraints():
    flat = {"type": "json_schema", "schema": INTEGER, "strict": True}
    assert take_constraint({"response_format": flat}).strict
    assert not msgspec.convert({"kind": "json_schema", "value": INTEGER, "param": "format"}, Constraint).strict


def test_translation_cannot_multiply_a_schema():
    sets = {f"k{n}": {"type": "array", "uniqueItems": True, "items": BASE} for n in range(1000)}
    with pytest.raises(RequestError, match="limit"):
        family(MODEL).params(json_schema={"properties": sets, "$defs": {"base": {"enum": [c * 999 for c in "abcd"]}}})


WORDS = [f"k{n}" for n in range(1500)]


@pytest.mark.parametrize(
    ("schema", "base"),
    [
        ({"oneOf": [BASE] * 4000, "discriminator": {"propertyName": "t"}}, listing("t", required=WORDS)),
        ({"oneOf": [BASE] * 4000, "discriminator": {"propertyName": "t"}}, {"$ref": "#/" + "a" * 1500}),
        ({"prefixItems": [{"uniqueItems": True, "items": BASE}] * 4000}, {"enum": WORDS}),
    ],
)
def test_many_references_to_a_large_schema_count_against_the_limit(schema, base):
    with pytest.raises(RequestError, match="limit of 4,194,304"):
        family(MODEL).params(json_schema=schema | {"$defs": {"base": base}})


def test_arguments_with_the_same_schema_copy_its_root_once(monkeypatch):
    monkeypatch.setattr("stoker.generation.input.grammars.arguments.extract", spy := Mock(wraps=extract))
    items = {"type": "array", "items": {"$ref": "#"}}
    lists = tool("f", **dict.fromkeys("abc", items))
    family("qwen-xml").params(tools=[lists], tool_choice="required")
    assert spy.call_count == 1
