"""The request bodies of /api/chat and /api/generate, and their conversion to a prompt and sampling fields."""

from itertools import product
from typing import Annotated, Any, Literal, Required, TypedDict

from msgspec import Meta

from stoker.api.body import CheckedLater, GenerationBody, KeepAliveBody, select
from stoker.api.peer_fields import PEER_FIELDS
from stoker.api.replies import (
    rename_fields,
)
from stoker.errors import RequestError
from stoker.generation.request.chat import ChatOptions, check_chat
from stoker.generation.request.types import Chat, Count, Effort, Raw, Sampling, check_sampling
from stoker.images.input import Base64, ImageInput, Parts, join_parts
from stoker.protocol.sampling import SAMPLER_FIELDS, TUNING_FIELDS, SamplerFields
from stoker.request_warnings import warn_unread_keys

_CONFLICTS = [
    ("system", "raw"),
    ("suffix", "raw"),
    ("system", "suffix"),
    *product(("images", "context"), ("raw", "suffix")),
]
# These configure model loading, permit shifting the context, or tune an unsupported sampler.
IGNORED = {"shift"} | {
    f"options.{name}"
    for name in (
        "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram", "f16_kv",
        "use_mmap", "use_mlock", "logits_all", "vocab_only", "embedding_only", "draft_num_predict", "mirostat_tau",
        "mirostat_eta",
    )
}  # fmt: skip
UNSUPPORTED: dict[str, Any] = {
    **PEER_FIELDS,
    **{f"options.{name}": off for name, off in PEER_FIELDS.items()},
    "images": ([],),  # In a chat, they belong in the messages.
    "context": ([],),
    "template": ("",),
    "session": (),
    "tool_choice": ("auto",),
    "_debug_render_only": (False,),
    "options.penalize_newline": (True,),
    **dict.fromkeys(("width", "height", "steps"), (0,)),
}


class OllamaOptions(SamplerFields[None], total=False):
    num_predict: Annotated[int, Meta(ge=-2)]  # A negative one is no limit.
    seed: int  # -1 is a random one.
    stop: str | list[str]
    repeat_penalty: CheckedLater[float]
    num_ctx: CheckedLater[int]


class OllamaBody(GenerationBody, KeepAliveBody, total=False):
    options: OllamaOptions
    format: Literal["", "json"] | dict[str, Any]
    think: bool | Effort
    truncate: bool
    logprobs: bool
    top_logprobs: Count


class OllamaMessage(TypedDict, total=False):
    role: Required[str]
    content: str
    thinking: str
    images: list[str]
    tool_calls: list[dict[str, Any]]
    tool_name: str
    tool_call_id: str


class OllamaChatBody(OllamaBody, total=False):
    messages: list[OllamaMessage]
    tools: CheckedLater[list[dict[str, Any]]]


class OllamaGenerateBody(OllamaBody, total=False):
    prompt: str
    suffix: str
    system: str
    raw: bool
    images: list[str]
    context: list[int]


def model_name(name: str | None) -> str | None:
    """Strips Ollama's default tag, which clients add to a name that has no tag."""
    return name and name.removesuffix(":latest")


def read_chat(body: OllamaChatBody) -> Chat | None:
    for message in body.get("messages", []):
        warn_unread_keys(message, OllamaMessage.__annotations__, "messages")
    turns = [
        {
            "role": message["role"].lower(),
            "content": _with_images(message.get("content", ""), message.get("images"), f"messages[{index}].images"),
            "reasoning_content": message.get("thinking"),
            "tool_calls": message.get("tool_calls"),
            "name": message.get("tool_name"),
            "tool_call_id": message.get("tool_call_id"),
        }
        for index, message in enumerate(body.get("messages", []))
    ]
    if not turns:
        return None
    continues = turns[-1]["role"] == "assistant" and not turns[-1]["tool_calls"]
    return check_chat(turns, **_chat_options(body) | {"tools": body.get("tools"), "continue_final_message": continues})


def read_prompt(body: OllamaGenerateBody) -> Chat | Raw | None:
    for name, other in _CONFLICTS:
        if body.get(name) and body.get(other):
            raise RequestError(f"{name} cannot be combined with {other}", param=name)
    prompt = body.get("prompt", "")
    if not (prompt or body.get("suffix") or body.get("images")):
        return None
    if body.get("raw") or body.get("suffix"):
        return Raw([prompt])
    contents = {"system": body.get("system"), "user": _with_images(prompt, body.get("images"), "images")}
    return check_chat([{"role": role, "content": one} for role, one in contents.items() if one], **_chat_options(body))


def read_sampling(body: OllamaBody) -> Sampling:
    return read_options(body.get("options", {}), "options", **select(body, ("logprobs", "top_logprobs")))


def read_options(options: OllamaOptions, param: str, **others: Any) -> Sampling:
    given = select(options, [*SAMPLER_FIELDS, "seed", "stop"]) | others
    given["max_tokens"] = options.get("num_predict")
    given |= dict.fromkeys(unset_fields(options))
    given["repetition_penalty"] = options.get("repeat_penalty", given.get("repetition_penalty"))
    if given.get("repeat_last_n") == 0:  # A penalty that is off may have any value.
        given["repetition_penalty"] = 1
    paths = {name: f"{param}.{name}" for name in ("stop", *TUNING_FIELDS)}
    with rename_fields(paths | {"repetition_penalty": f"{param}.repeat_penalty"}):
        return check_sampling(given)


def unset_fields(options: OllamaOptions) -> list[str]:
    """Returns the sampling fields that the options turn off, and that a preset therefore must not supply."""
    is_off = {"max_tokens": options.get("num_predict", 0) < 0, "seed": options.get("seed") == -1}
    return [name for name, off in is_off.items() if off]


def _chat_options(body: OllamaBody) -> ChatOptions:
    options = ChatOptions()
    if "truncate" in body:
        options["truncation"] = "auto" if body["truncate"] else "disabled"
    think = body.get("think")
    if isinstance(think, bool | None):
        return options | {"thinking": think}
    return options | {"thinking": think != "none", "reasoning_effort": think}


def _with_images(text: str, images: list[str] | None, name: str) -> str | Parts:
    """Puts the images before the text. Each is a URL or base64, which never contains a colon."""
    sources = (image if ":" in image[:8] else Base64(image) for image in images or ())
    return join_parts([*(ImageInput(source, f"{name}[{index}]") for index, source in enumerate(sources)), text])
