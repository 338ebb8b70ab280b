"""llama.cpp's sampling fields, restated in the library's terms."""

from typing import Annotated, Any

from msgspec import Meta

from stoker.checks import checked, unsupported
from stoker.errors import RequestError
from stoker.generation.request.types import Sampling, check_sampling

_RANDOM_SEEDS = (-1, 2**32 - 1)
_BANNED = -100
_PENALTIES_OFF: dict[str, float] = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}

# What leaving a sampler out of `samplers` means.
_WHEN_LEFT_OUT: dict[str, dict[str, float]] = {
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
    "penalties": _PENALTIES_OFF,
}
_SAMPLER_BY_LETTER = {
    "k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature", "e": "penalties", "i": "infill",
    "d": "dry", "y": "typ_p", "s": "top_n_sigma", "x": "xtc", "a": "adaptive_p", "f": "tfs_z",
}  # fmt: skip
_OTHER_SPELLINGS = {"temp": "temperature", "nucleus": "top_p", "typical_p": "typ_p", "typical": "typ_p"}
# llama.cpp's `infill` sampler keeps only tokens that are about as likely as the best one.
_INFILL_MIN_P = 0.5

# Each with the values at which it is off.
UNSERVED_SAMPLERS: dict[str, tuple[Any, ...]] = {
    "dynatemp_range": (0,),
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "adaptive_target": (-1,),
    "mirostat": (0,),
    "min_keep": (0, 1),
}


def take_sampling(fields: dict[str, Any]) -> Sampling:
    given = {name: fields.pop(name) for name in Sampling.__annotations__ if name in fields}
    for alias, name in {"n_cmpl": "n", "repeat_penalty": "repetition_penalty", "n_probs": "top_logprobs"}.items():
        if alias in fields:
            given[name] = checked(fields.pop(alias), Sampling.__annotations__[name], alias)
    if given.get("top_logprobs"):
        given["logprobs"] = True
    limit_name = "n_predict" if "n_predict" in fields else "max_tokens"
    limit = checked(fields.pop("n_predict", given.get("max_tokens", -1)), int, limit_name)
    given["max_tokens"] = limit if limit >= 0 else None
    if checked(given.get("temperature", 0), float, "temperature") < 0:
        given["temperature"] = 0
    if given.get("seed") in _RANDOM_SEEDS:
        del given["seed"]
    if "logit_bias" in given:
        given["logit_bias"] = _logit_bias(given["logit_bias"])

    if "samplers" in fields:
        given |= _chain(fields.pop("samplers"), given)
    window = checked(fields.pop("repeat_last_n", -1), Annotated[int, Meta(ge=-1)], "repeat_last_n")
    if window == 0:
        given |= _PENALTIES_OFF
    elif window > 0 and any(given.get(name, off) != off for name, off in _PENALTIES_OFF.items()):
        raise unsupported("repeat_last_n", "With a penalty, repeat_last_n other than -1 or 0")
    return check_sampling(given)


def _logit_bias(value: Any) -> dict[Any, float]:
    biases = checked(value, list[tuple[int, float | bool]] | dict[int, float | bool], "logit_bias")
    return {token: _BANNED if bias is False else bias for token, bias in dict(biases).items()}


def _chain(value: Any, given: dict[str, Any]) -> dict[str, float]:
    names = set()
    for entry in (listed := checked(value, str | list[str], "samplers")):
        name = _SAMPLER_BY_LETTER.get(entry) if isinstance(listed, str) else entry.replace("-", "_")
        if (name := _OTHER_SPELLINGS.get(name or "", name)) not in _SAMPLER_BY_LETTER.values():
            raise RequestError(f"Invalid samplers: {entry[:64]!r} is not a sampler", param="samplers")
        names.add(name)
    changes = {key: off for name, offs in _WHEN_LEFT_OUT.items() if name not in names for key, off in offs.items()}
    if "infill" in names:
        changes["min_p"] = max(_INFILL_MIN_P, checked((given | changes).get("min_p", 0), float, "min_p"))
    return changes
