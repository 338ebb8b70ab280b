"""Tools for the tests of every dialect."""

BIRDS = ["owl", "heron"]


def tool(name, properties, **extra):
    """The schema's keys are in the order that the ollama SDK imposes."""
    schema = {"type": "object", "required": list(properties), "properties": properties, **extra}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}", "parameters": schema}}


def for_anthropic(tool):
    function = dict(tool["function"])
    return {"input_schema": function.pop("parameters"), **function}


ADD = tool("add", {"a": {"type": "integer"}, "b": {"type": "integer"}})
# Any model soon ends a call to the first, and none can end a call to the second within a few tokens.
PICK = tool("pick", {"bird": {"type": "string", "enum": BIRDS}}, additionalProperties=False)
PUT = tool("put", {"text": {"type": "string", "minLength": 2000}}, additionalProperties=False)
PICK["function"]["strict"] = PUT["function"]["strict"] = True
