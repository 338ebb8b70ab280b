"""Classes as schemas, and functions as tools. The tiny model writes at random, so only the grammar shapes a reply."""

import asyncio
import copy
import dataclasses
import enum
import json
import pickle
import subprocess
import sys
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest

import stoker
from stoker.generation.request.python_types import function_tool


class Team(enum.Enum):
    BILLING = "billing"
    SHIPPING = "shipping"


@dataclasses.dataclass
class Owner:
    team: Team


@dataclasses.dataclass
class Plain:
    owner: Owner
    mood: Literal["calm", "angry"]
    urgent: bool | None = None


class Struct(msgspec.Struct, rename="camel"):
    the_owner: Owner
    stars: Annotated[int, msgspec.Meta(ge=1, le=5)]


class Pydantic(pydantic.BaseModel):
    owner: Owner
    stars: int = pydantic.Field(ge=1, le=5)
    urgent: bool | None = None


@dataclasses.dataclass
class Mixed:
    inner: Pydantic


@dataclasses.dataclass
class Constrained:
    stars: Annotated[int, pydantic.Field(ge=1, le=5)]


@dataclasses.dataclass
class Refusing:
    urgent: bool

    def __post_init__(self):
        raise AssertionError("never valid")


class RefusingModel(pydantic.BaseModel):
    urgent: bool

    @pydantic.field_validator("urgent")
    @classmethod
    def refuse(cls, _):
        raise ValueError("never valid")


@pytest.mark.parametrize(
    ("schema", "holds"),
    [
        (Plain, lambda one: type(one.owner.team) is Team and one.mood in ("calm", "angry")),
        (Struct, lambda one: type(one.the_owner) is Owner and 1 <= one.stars <= 5),
        (Pydantic, lambda one: type(one) is Pydantic and type(one.owner.team) is Team),
        (Mixed, lambda one: type(one.inner) is Pydantic),
        (Constrained, lambda one: 1 <= one.stars <= 5),
        (Annotated[list[Owner], msgspec.Meta(min_length=2, max_length=2)], lambda one: type(one[1]) is Owner),
        (tuple[Pydantic, bool], lambda one: type(one[0]) is Pydantic),
        (Team, lambda one: type(one) is Team),
        ({"const": {"a": [1]}}, lambda one: one == {"a": [1]}),
    ],
)
def test_parsed_is_an_instance_in_every_choice(tiny_model, schema, holds):
    reply = tiny_model.chat("Hi", json_schema=schema, seed=1, n=3).result()
    assert [holds(choice.parsed) for choice in reply.choices] == [True] * 3
    assert reply.parsed is reply.choices[0].parsed
    assert reply.warnings == []


def test_every_method_that_takes_a_schema_takes_a_class(tiny_model):
    async def awaited():
        return await tiny_model.chat("Hi", json_schema=Owner)

    methods = tiny_model.complete, tiny_model.session().chat, tiny_model.session().complete
    replies = [method("Hi", json_schema=Owner).result() for method in methods]
    replies += [tiny_model.infill("a", "b", json_schema=Owner, seed=1).result() for _ in range(2)]
    replies += [asyncio.run(awaited()), *tiny_model.map(["Hi"], json_schema=Owner)]
    assert [type(reply.parsed) for reply in replies] == [Owner] * 7


def test_a_typed_reply_can_be_saved(tiny_model):
    reply = tiny_model.chat("Hi", json_schema=Pydantic, seed=1).result()
    for saved in (pickle.loads(pickle.dumps(reply)), copy.deepcopy(reply)):  # noqa: S301
        assert (saved, saved.parsed) == (reply, reply.parsed)
    restored = stoker.Reply.from_json(reply.to_json())
    assert (restored, restored.parsed) == (reply, json.loads(reply.text))


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"json_schema": Plain, "max_tokens": 2}, "max_tokens"),
        ({"json_schema": Plain, "stop": ":"}, "truncated"),
        ({"json_schema": Refusing}, "never valid"),
        ({"json_schema": RefusingModel}, "urgent Value error, never valid"),
        ({"regex": "owl"}, "malformed"),
    ],
)
def test_a_reply_that_does_not_parse_says_why(tiny_model, keywords, cause):
    reply = tiny_model.chat("Hi", seed=1, **keywords).result()
    with pytest.raises(stoker.ParseError, match=cause) as caught:
        _ = reply.parsed
    assert caught.value.text == reply.text


@dataclasses.dataclass
class Unresolved:
    owner: "Missing"  # noqa: F821


@pytest.mark.parametrize(
    "keywords",
    [
        *({"json_schema": one} for one in (Owner(Team.BILLING), Pydantic(owner=Owner(Team.BILLING), stars=1), "{}", 3)),
        *({"json_schema": one} for one in (print, [Owner], asyncio.Event, Unresolved, Owner | Plain)),
        {"response_format": Pydantic},
        {"tools": print},
        *({"tools": [one]} for one in (lambda city: city, len, 3, asyncio.Event, Team)),
    ],
)
def test_anything_else_is_refused_by_name(tiny_model, keywords):
    with pytest.raises(stoker.RequestError) as caught:
        tiny_model.chat("Hi", **keywords)
    (name,) = keywords
    assert caught.value.param.startswith(name)
    assert str(caught.value).startswith(f"Invalid {name}")


def route(team: Team, stars: Annotated[Literal[1, 2], "How good"] = 1, tags: tuple[bool] = (True,), **_) -> None:
    """Routes a ticket."""


def test_a_function_is_a_tool(tiny_model):
    tool = function_tool(route, "tools")
    parameters = tool["function"]["parameters"]
    assert (tool["function"]["name"], tool["function"]["description"]) == ("route", "Routes a ticket.")
    assert parameters.keys() == {"type", "properties", "required", "$defs"}
    assert (list(parameters["properties"]), parameters["required"]) == (["team", "stars", "tags"], ["team"])
    assert parameters["properties"]["stars"] == {"enum": [1, 2], "description": "How good", "default": 1}
    assert tiny_model.render("Hi", tools=[route]) == tiny_model.render("Hi", tools=[tool]) != tiny_model.render("Hi")
    reply = tiny_model.chat("Hi", tools=[route], tool_choice="required", parallel_tool_calls=False, seed=1).result()
    assert (reply.tool_calls[0].name, Team(reply.tool_calls[0].arguments["team"]) in Team) == ("route", True)


def test_a_tool_may_be_a_method_or_a_class_and_may_use_pydantic():
    class Desk:
        def rate(
            self,
            ticket: Pydantic,
            stars: int = pydantic.Field(ge=1),
            top: int = pydantic.Field(3),
            note="",
            seen: list[int] = [],  # noqa: B006
        ):
            pass

    function = function_tool(Desk().rate, "tools")["function"]
    assert function.keys() == {"name", "parameters"}
    assert function["parameters"]["required"] == ["ticket", "stars"]
    assert function["parameters"]["properties"]["stars"]["minimum"] == 1
    assert function["parameters"]["properties"]["seen"]["default"] == []
    assert function_tool(Plain, "tools")["function"]["parameters"]["required"] == ["owner", "mood"]


def test_a_tool_needs_only_the_annotations_of_its_parameters():
    def assign(team: "Team", **_: "Missing") -> "Missing":  # noqa: F821
        pass

    assert function_tool(assign, "tools")["function"]["parameters"]["required"] == ["team"]


def test_an_annotation_that_does_not_resolve_is_explained(tiny_model):
    with pytest.raises(stoker.RequestError, match=r"'Missing' is not defined; .* top level"):
        tiny_model.chat("Hi", json_schema=Unresolved)


def test_pydantic_is_not_imported_for_other_classes():
    code = """
import dataclasses, sys, stoker.library.model
from stoker.generation.request.keywords import chat_request
def tool(city: str): pass
chat_request("Hi", json_schema=list[dataclasses.make_dataclass("Place", [("city", str)])], tools=[tool])
print("pydantic" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
