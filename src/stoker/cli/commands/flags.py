"""The flags that several verbs share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from stoker.cli.commands import usage_errors
from stoker.cli.commands.environment import KNOWN_VARIABLES
from stoker.options import Overflow, engine_options


def flag(name: str, metavar: str | None, description: str, **settings: Any) -> Any:
    """Declares an option that is also read from STOKER_<NAME>."""
    option = f"--{name.replace('_', '-')}"
    variable = f"STOKER_{name.upper()}"
    KNOWN_VARIABLES.add(variable)
    return typer.Option(option, envvar=variable, metavar=metavar, help=description, **settings)


MODEL_HELP = "A Hugging Face id (org/name[@REVISION][:QUANT]) or URL, a folder, a .gguf file, or a name in stoker list."
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
TemplateFile = Annotated[
    Path | None, flag("chat_template", "FILE", "A Jinja file to use in place of the model's chat template.")
]
TemplateKwargs = Annotated[
    str | None, flag("chat_template_kwargs", "JSON", "Default variables for the chat template, as a JSON object.")
]
OnOverflow = Annotated[
    Overflow | None,
    flag("overflow", None, "What to do with a conversation that outgrows the context. Default: refuse."),
]

MaxTokens = Annotated[int | None, typer.Option(metavar="N", min=-1, help="Maximum tokens in a reply; -1 is no limit.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8377
Host = Annotated[str, flag("host", "HOST", "The server's address. For TLS, write it as https://NAME.")]
Port = Annotated[int, flag("port", "PORT", "The server's port.", min=0, max=65535)]
ApiKey = Annotated[str | None, flag("api_key", "KEY", "The server's API key.")]

# The type, metavar and help of each field of EngineOptions, which holds the defaults and the valid values.
_ENGINE_FLAGS = {
    "threads": (int, "N", "Compute threads. Default: the cores this process may use."),
    "context": (int, "N", "Maximum tokens of prompt plus reply. Default: the model's own, if KV memory allows."),
    "runtime": (str, "auto|native|llamacpp|onnx|mlx", "The inference backend. Default: auto."),
    "device": (str, "auto|cpu|cuda[:N]", "Where the native runtime runs. Default: auto, which prefers an NVIDIA GPU."),
    "gpu_layers": (int, "N", "Layers that llama.cpp puts on the GPU, if any. Default: as many as fit."),
    "providers": (list[str], "NAME", "An execution provider for ONNX Runtime, best first. Repeatable."),
    "weights": (str, "q8|q4|bf16", "How safetensors weights are packed. Default: q8."),
    "kv_memory": (str, "SIZE", "Memory for the KV cache, such as 2G. Default: up to half of what is free."),
    "kv_bits": (
        int,
        "16|8",
        "Bits for each value in the KV cache. Default: 8 for quantized weights on the native runtime, else 16.",
    ),
    "disk_cache": (str, "SIZE", "Disk space for cached prefixes; 0 is off. Default: 10G, or a tenth of what is free."),
    "max_running": (int, "N", "Maximum requests running at once. Default: 32."),
    "max_queue": (int, "N", "Maximum requests waiting; more are refused. Default for serve: 256."),
    "speculate": (str, "auto|off|lookup|mtp|draft:MODEL", "Speculative decoding method. Default: auto."),
    "logit_processors": (list[str], "NAME=MODULE:FUNCTION", "A processor that requests may select. Repeatable."),
    "lora": (list[str], "NAME=PATH", "A LoRA adapter that requests may select by NAME. Repeatable."),
}
_FLEET_FLAGS = {
    "engines": (int, "N", "Data-parallel engines. Default: 1."),
    "listen": (str, "ADDRESS", "Start no engines; accept external ones at this ZeroMQ address."),
}


def with_engine_flags(verb: Callable[..., None], flags: dict[str, Any] = _ENGINE_FLAGS) -> Callable[..., None]:
    """Replaces the verb's `options` parameter with the flags that make it up."""

    @functools.wraps(verb)
    def run(**arguments: Any) -> None:
        with usage_errors():
            options = engine_options(**{name: arguments.pop(name) for name in flags})
        verb(**arguments, options=options)

    parameters = [parameter for name, parameter in inspect.signature(verb).parameters.items() if name != "options"]
    for name, (kind, metavar, description) in flags.items():
        annotation = Annotated[kind | None, flag(name, metavar, description)]  # type: ignore[valid-type]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


with_fleet_flags = functools.partial(with_engine_flags, flags=_ENGINE_FLAGS | _FLEET_FLAGS)
