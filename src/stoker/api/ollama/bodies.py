"""The bodies of /api/chat and /api/generate, and their conversion to a request."""

from typing import Annotated, Any, Literal, Required, TypedDict

from stoker.api.body import Absent, CheckedLater, GenerationBody, KeepAliveBody, rename_error_fields, select
from stoker.checks import unsupported
from stoker.errors import RequestError
from stoker.generation.request.chat import ChatOptions, check_chat
from stoker.generation.request.constraints import JSON_OBJECT
from stoker.generation.request.types import Chat, Constraint, Count, Effort, Raw, Sampling, check_sampling
from stoker.images.input import Base64, ImageInput, Parts, join_parts
from stoker.protocol.sampling import SAMPLER_FIELDS, SamplerFields

_CONFLICTS = [("system", "raw"), ("suffix", "raw"), ("system", "suffix"), ("images", "raw"), ("images", "suffix")]
# These configure model loading, permit truncating the prompt, or tune an unsupported sampler.
IGNORED = {"truncate", "shift"} | {
    f"options.{name}"
    for name in (
        "num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram", "f16_kv",
        "use_mmap", "use_mlock", "logits_all", "vocab_only", "embedding_only", "draft_num_predict", "mirostat_tau",
        "mirostat_eta",
    )
}  # fmt: skip
UNSUPPORTED: dict[str, Any] = {
    "images": ([],),  # In a chat, they belong in the messages.
    "context": ([],),
    "template": ("",),
    "session": (),
    "tool_choice": ("auto",),
    "_debug_render_only": (False,),
    "options.mirostat": (0,),
    "options.typical_p": (1,),
    "options.tfs_z": (1,),
    "options.penalize_newline": (True,),
    **dict.fromkeys(("width", "height", "steps"), (0,)),
}


class OllamaOptions(SamplerFields[None], total=False):
    num_predict: Annotated[Count, Absent((-1, -2))]
    seed: Annotated[int, Absent((-1,))]
    stop: str | list[str]
    repeat_penalty: CheckedLater[float]
    repeat_last_n: int


class OllamaBody(GenerationBody, KeepAliveBody, total=False):
    options: OllamaOptions
    format: Literal["", "json"] | dict[str, Any]
    think: bool | Effort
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


def read_chat(body: OllamaChatBody) -> Chat | None:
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
    return check_chat(turns, **_thinking(body) | {"tools": body.get("tools"), "continue_final_message": continues})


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
    return check_chat([{"role": role, "content": one} for role, one in contents.items() if one], **_thinking(body))


def read_sampling(body: OllamaBody) -> Sampling:
    options = body.get("options", {})
    given = select(options, [*SAMPLER_FIELDS, "seed", "stop"]) | select(body, ("logprobs", "top_logprobs"))
    given["max_tokens"] = options.get("num_predict")
    given["repetition_penalty"] = options.get("repeat_penalty", given.get("repetition_penalty"))
    window = options.get("repeat_last_n", -1)
    if window == 0:
        given["repetition_penalty"] = 1
    elif window != -1 and given["repetition_penalty"] not in (None, 1):
        raise unsupported("options.repeat_last_n", "A repeat_penalty over part of the context (options.repeat_last_n)")
    with rename_error_fields({"stop": "options.stop", "repetition_penalty": "options.repeat_penalty"}):
        return check_sampling(given)


def read_format(body: OllamaBody) -> Constraint | None:
    if (wanted := body.get("format", "")) == "":
        return None
    return Constraint("json_schema", JSON_OBJECT if wanted == "json" else wanted, "format")


def _thinking(body: OllamaBody) -> ChatOptions:
    if isinstance(think := body.get("think"), bool | None):
        return {"thinking": think}
    return {"thinking": think != "none", "reasoning_effort": think}


def _with_images(text: str, images: list[str] | None, name: str) -> str | Parts:
    """Puts the images before the text. Each is a URL or base64, which never contains a colon."""
    sources = (image if ":" in image[:8] else Base64(image) for image in images or ())
    return join_parts([*(ImageInput(source, f"{name}[{index}]") for index, source in enumerate(sources)), text])
