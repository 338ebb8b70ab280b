"""Lists Stoker's public interface as lines of text, so that a release can be recorded and compared."""

import dataclasses
import inspect
import re
import tempfile
import typing
from importlib import import_module
from pathlib import Path

import typer
from prometheus_client.parser import text_string_to_metric_families

import stoker
from stoker.cli.verbs import app
from stoker.errors import StokerError
from stoker.fleet.settings import Settings
from stoker.options import EngineOptions
from stoker.server.config import read_config
from tests.fim_models import write_fim_model
from tests.servers import COMPLETIONS, serving

RECORDED = Path(__file__).parent / "interface.txt"
# These protocols are part of how programs use a class.
_SPECIAL_METHODS = ("iter", "next", "aiter", "anext", "await", "enter", "exit", "aenter", "aexit", "add")
# A program gets these from a reply, a frame or a registration, though no module exports them.
_RETURNED_TYPES = {
    "stoker.Reply.fim": lambda: typing.get_type_hints(stoker.Reply)["fim"],
    "stoker.Reply.session": lambda: typing.get_type_hints(stoker.Reply)["session"],
    "stoker.Delta.tool_calls": lambda: typing.get_type_hints(stoker.Delta)["tool_calls"],
    "stoker.wire.Registration.stoker": lambda: _registration_field("stoker"),
    "stoker.wire.Registration.capabilities": lambda: _registration_field("capabilities"),
}


def library():
    yield from _module("stoker")
    yield from _module("stoker.wire")
    yield from _module("stoker.fleet")
    control = import_module("stoker.wire.control")
    for name, value in vars(control).items():
        if inspect.isclass(value) and value.__module__.startswith("stoker.") and not name.startswith("_"):
            yield from _class(f"stoker.wire.control.{name}", value)
    for path, hint in _RETURNED_TYPES.items():
        yield from (f"{path}.{field}" for field in typing.get_args(hint())[0].__struct_fields__)
    yield from (f"stoker.load keyword {name}" for name in EngineOptions.__struct_fields__)
    yield from (f"stoker.fleet.app argument {name}" for name in Settings.__struct_fields__ if name != "options")


def adapter():
    yield from _module("stoker.pydantic_ai")


def command(parent=None, path="stoker"):
    parent = parent or typer.main.get_command(app)
    yield path
    arguments = [parameter for parameter in parent.params if parameter.param_type_name == "argument"]
    yield f"{path} requires [{', '.join(one.opts[0] for one in parent.params if one.required)}]"
    for parameter in parent.params:
        if parameter in arguments:
            yield f"{path} argument {arguments.index(parameter)}"
        else:
            yield from (f"{path} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
        if parameter.envvar:
            yield f"{path} ${parameter.envvar}"
    for name, verb in getattr(parent, "commands", {}).items():
        yield from command(verb, f"{path} {name}")


def variables():
    """Yields the environment variables that the source names. `command` yields those that belong to flags."""
    for file in Path(stoker.__file__).parent.rglob("*.py"):
        yield from re.findall(r'"(STOKER_[A-Z_]+)"', file.read_text())


def config():
    """Yields the config file's keys, which the error for an unknown key lists."""
    for table in ("", "models.NAME", "models.NAME.sampling"):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "config.toml")
            file.write_text(f"[{table}]\n" * bool(table) + "zzzz = 1")
            try:
                read_config(file)
            except StokerError as error:
                keys = str(error).partition("the keys here are ")[2].split(", ")
                yield from (f"{table}.{key}".lstrip(".") for key in keys)


def server():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with serving(folder, write_fim_model(folder / "model", "qwen"), "--threads", 1) as running:
            running.post(COMPLETIONS, prompt="a", max_tokens=2, ignore_eos=True).raise_for_status()
            for path, operations in running.http.get("/openapi.json").json()["paths"].items():
                yield from (f"{method.upper()} {path}" for method in operations)
            if running.http.get("/").is_success:
                yield "GET /"
            for family in text_string_to_metric_families(running.http.get("/metrics").text):
                if family.name.startswith("stoker_"):
                    yield f"{family.type} {family.name}"
                    labels = {label for sample in family.samples for label in sample.labels}
                    yield from (f"{family.type} {family.name} label {label}" for label in labels)


PARTS = {part.__name__: part for part in (library, adapter, command, variables, config, server)}


def describe(part):
    return {f"{part}: {line}" for line in PARTS[part]()}


def _registration_field(name):
    return typing.get_type_hints(import_module("stoker.wire").Registration)[name]


def _module(name):
    module = import_module(name)
    for member in module.__all__:
        path = f"{name}.{member}"
        value = getattr(module, member)
        yield path
        if inspect.isclass(value):
            yield from _class(path, value)
        elif callable(value):
            yield from _parameters(path, value)


def _class(path, cls):
    yield path
    bases = [base for base in cls.__mro__ if base.__module__.startswith("stoker")]
    if issubclass(cls, Exception):
        yield from (f"{path} is a {base.__name__}" for base in cls.__mro__[1:-2])
    if dataclasses.is_dataclass(cls) or hasattr(cls, "__struct_fields__") or hasattr(cls, "_fields"):
        yield from _parameters(path, cls)
    elif any("__init__" in vars(base) for base in bases):
        yield from _parameters(path, cls.__init__)
    special = {f"__{name}__" for name in _SPECIAL_METHODS}
    for name in {name for base in bases for name in vars(base) if not name.startswith("_") or name in special}:
        yield f"{path}.{name}"
        if not name.startswith("_") and inspect.isroutine(member := getattr(cls, name)) and callable(member):
            yield from _parameters(f"{path}.{name}", member)


def _parameters(path, function):
    """Yields the required parameters, every parameter's name, and the position of each positional one."""
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    yield f"{path} requires [{', '.join(one.name for one in named if one.default is one.empty)}]"
    for position, parameter in enumerate(named):
        yield f"{path} keyword {parameter.name}"
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{path} argument {position} is {parameter.name}"
    for overload in typing.get_overloads(function):
        parameters += inspect.signature(overload).parameters.values()
    for parameter in parameters:
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            (keywords,) = typing.get_args(parameter.annotation)
            yield from (f"{path} keyword {name}" for name in (typing.get_origin(keywords) or keywords).__annotations__)
