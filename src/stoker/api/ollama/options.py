"""The fields of chat and generate that say how to generate."""

from typing import Any, Literal

from stoker.api.dialect import dismiss_rest, inline, known_as, take
from stoker.checks import unsupported
from stoker.generation.request.chat import ChatOptions
from stoker.generation.request.constraints import JSON_OBJECT
from stoker.generation.request.types import Constraint, Effort, Sampling, check_sampling

_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "seed", "stop", "presence_penalty", "frequency_penalty")
_SAMPLING = {name: f"options.{name}" for name in _SAME_NAMES} | {
    "max_tokens": "options.num_predict",
    "repetition_penalty": "options.repeat_penalty",
    "logprobs": "logprobs",
    "top_logprobs": "top_logprobs",
}
# These say how to load a model, or permit cutting a prompt, or tune a sampler that is off.
_HINTS = {"truncate", "shift"} | {
    f"options.{name}"
    for name in (
        "num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram", "f16_kv",
        "use_mmap", "use_mlock", "logits_all", "vocab_only", "embedding_only", "draft_num_predict", "mirostat_tau",
        "mirostat_eta",
    )
}  # fmt: skip
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "images": ([],),  # chat has them in its messages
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


def take_sampling(fields: dict[str, Any]) -> Sampling:
    inline(fields, "options")
    given = {ours: fields.pop(theirs, None) for ours, theirs in _SAMPLING.items()}
    if given["max_tokens"] in (-1, -2):  # no limit but the context
        del given["max_tokens"]
    if given["seed"] == -1:  # a random one
        del given["seed"]
    window = take(fields, "options.repeat_last_n", int)
    if window == 0:
        given["repetition_penalty"] = 1
    elif window not in (None, -1) and given["repetition_penalty"] not in (None, 1):
        raise unsupported("options.repeat_last_n", "A repeat_penalty over part of the context (options.repeat_last_n)")
    with known_as(_SAMPLING):
        return check_sampling(given)


def take_format(fields: dict[str, Any]) -> Constraint | None:
    wanted = take(fields, "format", Literal["", "json"] | dict[str, Any])
    if wanted in (None, ""):
        return None
    return Constraint("json_schema", JSON_OBJECT if wanted == "json" else wanted, "format")


def take_think(fields: dict[str, Any]) -> ChatOptions:
    think = take(fields, "think", bool | Effort)
    if isinstance(think, bool | None):
        return {"thinking": think}
    return {"thinking": think != "none", "reasoning_effort": think}


def dismiss_options(fields: dict[str, Any]) -> None:
    dismiss_rest(fields, _UNSUPPORTED, _HINTS)
