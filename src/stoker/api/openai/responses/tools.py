"""Presents each kind of Responses tool as a plain function, because chat templates support nothing else."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, NotRequired, Required, TypedDict

from stoker.api.body import Name, Schema, Whole, select
from stoker.checks import unsupported
from stoker.errors import RequestError
from stoker.generation.input.grammars.custom import GrammarChecker
from stoker.generation.request.deferred_tools import Definitions
from stoker.generation.request.types import GRAMMAR_KEY
from stoker.request_warnings import warn

SEARCH = "tool_search"
CUSTOM_ARGUMENT = "input"
_ITEM_TYPES = {"function": "function_call", "custom": "custom_tool_call", SEARCH: "tool_search_call"}


class Callee(NamedTuple):
    """The client's name and item type for a function that the model is offered."""

    item_type: str
    name: str
    namespace: str | None = None


class CustomFormat(TypedDict, total=False):
    type: Required[Literal["text", "grammar"]]
    syntax: Literal["lark", "regex"]
    definition: str


class _Function(TypedDict, total=False):
    description: str | None
    parameters: dict[str, Any] | None
    strict: bool | None
    defer_loading: bool | None


class NamedTool(_Function):
    type: Literal["function", "custom", "namespace"]
    name: Name
    format: NotRequired[CustomFormat | None]
    tools: NotRequired[list[dict[str, Any]]]  # A namespace's members.


class SearchTool(_Function):
    type: Literal["tool_search"]
    execution: NotRequired[Any]


class HostedTool(TypedDict):
    type: Name


class AllowedTool(TypedDict, total=False):
    type: Required[str]
    name: str | None
    namespace: str | None


class ToolChoice(AllowedTool, total=False):
    mode: Literal["auto", "required"]
    tools: list[AllowedTool]


ResponsesTool = Whole[NamedTool] | Whole[SearchTool] | HostedTool
_TOOLS = Schema(list[ResponsesTool])


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    def __init__(self) -> None:
        self.functions: dict[str, dict[str, Any]] = {}
        self._deferred: set[str] = set()
        self._definitions = Definitions(self.functions, "input")
        self._callees: dict[str, Callee] = {}
        self.skipped: list[str] = []  # The types of hosted tools, which Stoker cannot run.
        self.unenforced: list[str] = []  # The custom tools whose grammar is shown to the model, but not enforced.
        self._grammars = GrammarChecker()

    def add(self, tools: Any, param: str, group: NamedTool | None = None) -> list[Any]:
        """Checks the tools, and returns those that the model is offered. `group` is their namespace."""
        tools = _TOOLS.decode(tools, param)
        return [tool for index, tool in enumerate(tools) if self._add(tool, f"{param}[{index}]", group)]

    @property
    def listed(self) -> set[str]:
        """The functions that the model must see from the start. Only a client's search can load a deferred one."""
        return self.functions.keys() - (self._deferred if SEARCH in self.functions else set())

    def definitions(self, tools: list[dict[str, Any]], namespace: str | None = None) -> Iterator[str]:
        """Yields a line for each function of these tools, which must have been added."""
        for tool in tools:
            if tool["type"] == "namespace":
                yield from self.definitions(tool.get("tools", []), tool["name"])
            elif (name := flat_name(str(tool.get("name", tool["type"])), namespace)) in self.functions:
                yield self._definitions.write(name)

    def callee(self, name: str) -> Callee:
        """An unknown name is passed on as a function call, for the client to reject."""
        return self._callees.get(name) or Callee("function_call", name)

    def chat_options(self, choice: str | ToolChoice) -> dict[str, Any]:
        names = list(self.functions)
        chat_choice: Any = choice
        if isinstance(choice, dict) and choice["type"] == "allowed_tools":
            allowed = choice.get("tools", [])
            for one in allowed:
                if one["type"] not in self.skipped and not any(_allows(one, self._callees[name]) for name in names):
                    raise RequestError("tool_choice asks for a tool that is not in tools", param="tool_choice")
            names = [name for name in names if any(_allows(one, self._callees[name]) for one in allowed)]
            chat_choice = choice.get("mode", "auto")
        elif isinstance(choice, dict):
            if choice["type"] not in _ITEM_TYPES:
                raise unsupported("tool_choice", f"Forcing a tool of type {choice['type']!r}")
            found = [name for name in names if _allows(choice, self._callees[name])]
            exact = flat_name(choice.get("name") or choice["type"], choice.get("namespace"))
            chat_choice = {"type": "function", "function": {"name": found[0] if len(found) == 1 else exact}}
        tools = [{"type": "function", "function": self.functions[name]} for name in names]
        return {"tools": tools, "tool_choice": chat_choice}

    def _add(self, tool: Any, param: str, group: NamedTool | None) -> bool:
        kind = tool["type"]
        if kind == "namespace":
            if group:
                raise unsupported(param, "A namespace within a namespace")
            self.add(tool.get("tools", []), f"{param}.tools", tool)
            return True
        if kind not in _ITEM_TYPES or (kind == SEARCH and tool.get("execution") != "client"):
            self.skipped.append(kind)
            warn("omitted_content", "tools", f"A tool of type {kind[:64]!r} was left out, because Stoker cannot run it")
            return False

        callee = Callee(_ITEM_TYPES[kind], SEARCH if kind == SEARCH else tool["name"], group["name"] if group else None)
        name = flat_name(callee.name, callee.namespace)
        if self._callees.setdefault(name, callee) != callee:
            raise RequestError(f"Two different tools would both be called {name!r}", param=f"{param}.name")
        description = "\n\n".join(filter(None, [group and group.get("description"), tool.get("description")]))
        schema = self._custom(name, tool.get("format")) if kind == "custom" else select(tool, ("parameters", "strict"))
        function = {"name": name, "description": description or None, **schema}
        if tool.get("defer_loading"):
            self._deferred.add(name)
        self.functions[name] = {key: value for key, value in function.items() if value is not None}
        return True

    def _custom(self, name: str, text_format: CustomFormat | None) -> dict[str, Any]:
        """Makes a custom tool's free text the only argument of a function."""
        text = {"type": "string"}
        grammar = None
        if text_format and text_format["type"] == "grammar":
            definition = text_format.get("definition", "")
            if text_format.get("syntax") == "regex":
                text["pattern"] = f"^(?:{definition})$"
            else:
                text["description"] = f"Text that follows this Lark grammar:\n{definition}"
                if fault := self._grammars.fault(definition):
                    self.unenforced.append(name)
                    warn("unenforced_constraint", "tools", f"The grammar of tool {name!r} is not enforced: {fault}")
                else:
                    grammar = definition
        schema = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
        strict = bool(grammar) or "pattern" in text  # This makes the reply's grammar enforce the input.
        return {"parameters": schema | {"additionalProperties": False}, "strict": strict or None, GRAMMAR_KEY: grammar}


def _allows(choice: AllowedTool, callee: Callee) -> bool:
    if choice["type"] == "namespace":
        return choice.get("name") == callee.namespace
    return (choice.get("name") or choice["type"]) == callee.name and choice.get("namespace") in (None, callee.namespace)
