"""The dialect's kinds of tools as plain functions, which are all that chat templates know, and the way back."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from stoker.checks import checked, unsupported
from stoker.errors import RequestError

Name = Annotated[str, Meta(min_length=1)]
SEARCH = "tool_search"
CUSTOM_ARGUMENT = "input"
_ITEM_TYPES = {"function": "function_call", "custom": "custom_tool_call", SEARCH: "tool_search_call"}


class Callee(NamedTuple):
    """What the client calls a function that the model was offered."""

    item_type: str
    name: str
    namespace: str | None = None


class _Format(Struct):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Tool(Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _Format | None = None
    tools: list[dict[str, Any]] = []


class _Choice(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list["_Choice"] = []


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    def __init__(self) -> None:
        self._functions: dict[str, dict[str, Any]] = {}
        self._callees: dict[str, Callee] = {}
        self.skipped: list[str] = []  # the types of tools that only a host could run
        self.unenforced: list[str] = []  # custom tools whose grammar the model is shown, but not held to

    def add(self, tools: Any, param: str) -> list[dict[str, Any]]:
        """Returns those that the model is offered."""
        listed = checked(tools, list[dict[str, Any]], param)
        return [tool for index, tool in enumerate(listed) if self._add(tool, f"{param}[{index}]", None)]

    def callee(self, name: str) -> Callee:
        """A name that the model made up is the client's to refuse."""
        return self._callees.get(name) or Callee("function_call", name)

    def keywords(self, tool_choice: Any) -> dict[str, Any]:
        """`tools` and `tool_choice`, as a chat takes them."""
        names = list(self._functions)
        choice = checked(tool_choice, Literal["auto", "none", "required"] | _Choice, "tool_choice")
        if isinstance(choice, _Choice) and choice.type == "allowed_tools":
            for one in choice.tools:
                if one.type not in self.skipped and not any(_allows(one, callee) for callee in self._callees.values()):
                    raise RequestError("tool_choice asks for a tool that is not in tools", param="tool_choice")
            names = [name for name in names if any(_allows(one, self._callees[name]) for one in choice.tools)]
            choice = choice.mode
        elif isinstance(choice, _Choice):
            if choice.type not in ("function", "custom", SEARCH):
                raise unsupported("tool_choice", f"Forcing a tool of type {choice.type!r}")
            found = [name for name in names if _allows(choice, self._callees[name])]
            exact = flat_name(choice.name or choice.type, choice.namespace)
            choice = {"type": "function", "function": {"name": found[0] if len(found) == 1 else exact}}
        tools = [{"type": "function", "function": self._functions[name]} for name in names]
        return {"tools": tools, "tool_choice": choice}

    def _add(self, given: dict[str, Any], param: str, group: _Tool | None) -> bool:
        kind = checked(given.get("type"), Name, f"{param}.type")
        searches = kind == SEARCH and given.get("execution") == "client"
        if kind not in ("function", "custom", "namespace") and not searches:
            self.skipped.append(kind)
            return False
        tool: _Tool = checked(given | {"name": SEARCH} if searches else given, _Tool, param)
        if kind == "namespace":
            if group:
                raise unsupported(param, "A namespace within a namespace")
            for index, member in enumerate(tool.tools):
                self._add(member, f"{param}.tools[{index}]", tool)
            return True

        callee = Callee(_ITEM_TYPES[kind], tool.name, group.name if group else None)
        name = flat_name(callee.name, callee.namespace)
        if self._callees.setdefault(name, callee) != callee:
            raise RequestError(f"Two different tools would both be called {name!r}", param=f"{param}.name")
        description = "\n\n".join(filter(None, [group.description if group else None, tool.description]))
        function: dict[str, Any] = {"name": name, "description": description or None}
        function |= (
            self._custom(name, tool) if kind == "custom" else {"parameters": tool.parameters, "strict": tool.strict}
        )
        self._functions[name] = {key: value for key, value in function.items() if value is not None}
        return True

    def _custom(self, name: str, tool: _Tool) -> dict[str, Any]:
        """Free text becomes a function's only argument."""
        text, strict = {"type": "string"}, None
        if tool.format and tool.format.type == "grammar":
            if tool.format.syntax == "regex":
                text["pattern"], strict = f"^(?:{tool.format.definition})$", True
            else:
                text["description"] = f"Text that follows this Lark grammar:\n{tool.format.definition}"
                self.unenforced.append(name)
        schema = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
        return {"parameters": schema | {"additionalProperties": False}, "strict": strict}


def _allows(choice: _Choice, callee: Callee) -> bool:
    if choice.type == "namespace":
        return choice.name == callee.namespace
    return (choice.name or choice.type) == callee.name and choice.namespace in (None, callee.namespace)
