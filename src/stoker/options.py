"""The model-loading options that the command line, the library and the engine process share."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict, get_args, get_origin

import msgspec

from stoker.errors import RequestError
from stoker.system import module_command

BOOTSTRAP_PORT = 8998
MAX_ADAPTERS = 64  # for each model

Positive = Annotated[int, msgspec.Meta(ge=1)]
Overflow = Literal["refuse", "drop-oldest"]


class EngineOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None leaves the choice to the engine."""

    threads: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    context: Annotated[int, msgspec.Meta(ge=2)] | None = None
    runtime: Literal["auto", "native", "llamacpp", "onnx", "mlx"] = "auto"
    device: Annotated[str, msgspec.Meta(pattern=r"^(auto|cpu|cuda(:[0-9]{1,4})?)$(?!\n)")] = "auto"
    gpu_layers: Annotated[int, msgspec.Meta(ge=0)] | None = None
    providers: tuple[str, ...] = ()
    weights: Literal["q8", "q4", "bf16"] | None = None
    kv_memory: Positive | None = None
    kv_bits: Literal[16, 8] | None = None
    disk_cache: Annotated[int, msgspec.Meta(ge=0)] | None = None
    max_running: Positive = 32
    max_queue: Annotated[int, msgspec.Meta(ge=0)] | None = None  # unlimited unless a server sets it
    speculate: Annotated[str, msgspec.Meta(pattern="^(auto|off|lookup|mtp|draft:.+)$")] = "auto"
    logit_processors: tuple[str, ...] = ()  # each as NAME=MODULE:FUNCTION
    lora: tuple[str, ...] = ()  # each as NAME=PATH
    engines: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 1
    listen: str | None = None  # the address for externally started engines

    @property
    def draft_model(self) -> str | None:
        return self.speculate.removeprefix("draft:") if self.speculate.startswith("draft:") else None

    @property
    def adapters(self) -> dict[str, str]:
        """Maps the name of each of `lora` to its path or Hugging Face id."""
        return {name: source for name, _, source in (entry.partition("=") for entry in self.lora)}


class EngineKeywords(TypedDict, total=False):
    """`EngineOptions` as `load` takes them. A test keeps the two in step."""

    threads: int | None
    context: int | None
    runtime: Literal["auto", "native", "llamacpp", "onnx", "mlx"] | None
    device: str | None
    gpu_layers: int | None
    providers: Sequence[str] | None
    weights: Literal["q8", "q4", "bf16"] | None
    kv_memory: int | str | None
    kv_bits: Literal[16, 8] | None
    disk_cache: int | str | None
    max_running: int | None
    max_queue: int | None
    speculate: str | None
    logit_processors: Sequence[str] | None
    lora: Sequence[str] | Mapping[str, str | os.PathLike[str]] | None
    engines: int | None
    listen: str | None


def engine_options(**given: Any) -> EngineOptions:
    """Validates options as users write them: None means absent, and a size may be text such as "4G"."""
    values = {name: value for name, value in given.items() if value is not None}
    for name in ("kv_memory", "disk_cache"):
        if isinstance(size := values.get(name), str):
            values[name] = parse_size(size, name)
    if "lora" in values:
        values["lora"] = _lora_entries(values["lora"])
    for name, value in values.items():
        try:
            msgspec.convert({name: value}, EngineOptions)
        except msgspec.ValidationError as error:
            kind = EngineOptions.__annotations__.get(name)
            literals = (one for one in (kind, *get_args(kind)) if get_origin(one) is Literal)  # It may be optional.
            choices = get_args(next(literals, None))
            choices = ("auto", "cpu", "cuda or cuda:N") if name == "device" else choices
            reason = f"choose from {', '.join(map(str, choices))}" if choices else str(error).partition(" - at ")[0]
            raise RequestError(f"{name}={value!r} is not a valid option: {reason}", param=name) from None
    return msgspec.convert(values, EngineOptions)


def _lora_entries(given: Any) -> list[str]:
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, list | tuple):
        pairs = [entry.partition("=")[::2] if isinstance(entry, str) else ("", entry) for entry in given]
    else:
        raise RequestError(f"lora={given!r} is not valid: it is a list of NAME=PATH", param="lora")
    if len(pairs) > MAX_ADAPTERS:
        raise RequestError(f"a model has at most {MAX_ADAPTERS} adapters", param="lora")
    entries: dict[str, str] = {}
    for name, source in pairs:
        if not (name and source and isinstance(source, str | os.PathLike)):
            raise RequestError(f"write the adapter {str(name or source)!r} as NAME=PATH", param="lora")
        if check_adapter_name(name, "lora") in entries:
            raise RequestError(f"two adapters are named {name}", param="lora")
        entries[name] = f"{name}={os.fspath(source)}"
    return list(entries.values())


def check_adapter_name(name: Any, param: str) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[\w.:/@+-]{1,128}", name)):
        raise RequestError("an adapter's name has 1 to 128 letters, digits and any of ._:/@+-", param=param)
    return name


class ChatDefaults(msgspec.Struct, frozen=True, kw_only=True):
    """How a model's conversations become prompts, where a request does not say."""

    chat_template_kwargs: dict[str, Any] = {}
    overflow: Overflow = "refuse"


def chat_defaults(chat_template_kwargs: Any = None, overflow: Any = None) -> ChatDefaults:
    """Validates the values as users write them: None means absent, and the variables may be JSON text."""
    if overflow not in (None, *get_args(Overflow)):
        message = f"overflow={overflow!r} is not valid: choose from {', '.join(get_args(Overflow))}"
        raise RequestError(message, param="overflow")
    try:
        text = (
            chat_template_kwargs if isinstance(chat_template_kwargs, str) else msgspec.json.encode(chat_template_kwargs)
        )
        variables = msgspec.json.decode(text, type=dict[str, Any] | None)
    except (ValueError, TypeError, RecursionError) as error:
        message = f'chat_template_kwargs must be a JSON object such as {{"enable_thinking": false}}: {error}'
        raise RequestError(message, param="chat_template_kwargs") from None
    return ChatDefaults(chat_template_kwargs=variables or {}, overflow=overflow or "refuse")


def parse_size(text: str, name: str) -> int:
    """Parses "512M", "1.5 GB", "2GiB" or "4096" as bytes. Units are powers of 1024."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?)?b?\s*", text, re.IGNORECASE)
    if not match:
        raise RequestError(f"{name}={text!r} is not a size; write it like 512M or 4G", param=name)
    size = float(match[1]) * (1 << 10 * " kmgt".index((match[2] or " ").lower()))
    if size >= 1 << 63:
        raise RequestError(f"{name}={text!r} is too large", param=name)
    return int(size)


def parse_api_key(text: str, name: str = "api_key") -> str:
    """Returns the key without the white space around it. An error never quotes the key."""
    if not (key := text.strip()):  # such as a shell variable that was not set
        raise RequestError(f"{name} is empty", param=name)
    if not key.isprintable():
        raise RequestError(f"{name} holds a control or invisible character, which clients cannot send", param=name)
    return key


def format_size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


class EngineLaunch(msgspec.Struct, frozen=True, kw_only=True):
    """The arguments of an engine process.

    A `supervised` engine exits when its standard input closes, and writes the reason for a failed start to its
    standard output, for its parent to report. Logs go to standard error either way.
    """

    path: str
    name: str
    connect: str
    options: EngineOptions = EngineOptions()
    index: int = 0
    role: Literal["both", "prefill", "decode"] = "both"
    bootstrap_host: str = "127.0.0.1"
    bootstrap_port: int = BOOTSTRAP_PORT
    supervised: bool = False
    log_level: int = 20

    def command(self) -> list[str]:
        return module_command("stoker.engine", msgspec.json.encode(self).decode())
