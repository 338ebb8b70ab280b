"""Models to suggest to a user who has none, and the choice of those that suit this machine."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from stoker.hardware import default_threads
from stoker.models.hub.names import match_name
from stoker.models.hub.repository import cache_root, free_disk
from stoker.options import format_size
from stoker.system import shell_quote

SPEECH_MODEL = "openai/whisper-base"  # A small one, for a user who has none.
_MB = 1_000_000
_COUNT = 4
_MEMORY_SHARE = 0.85  # The rest is left for a longer context than the minimum.
_BYTES_PER_CORE = 2000 * _MB  # A core reads about 12 GB/s, so a model within this decodes about 6 tokens a second.


class Suggestion(NamedTuple):
    name: str
    description: str
    size: int  # The bytes to download.
    weights: int  # The bytes of its packed weights, which take disk space too.
    memory: int  # The minimum that it needs to load, by the server's estimate.
    active_share: float = 1  # The part of the weights that each token reads.


# They are ungated and under the Apache 2.0 licence. Their order is by the number of parameters.
SUGGESTIONS = (
    Suggestion(
        "HuggingFaceTB/SmolLM2-360M-Instruct", "360M parameters, English. A small download for a first try",
        724 * _MB, 385 * _MB, 568 * _MB,
    ),
    Suggestion(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct", "1.7B parameters, English",
        3423 * _MB, 1819 * _MB, 2062 * _MB,
    ),
    Suggestion(
        "HuggingFaceTB/SmolLM3-3B", "3B parameters, six languages. Reasons before it answers, and calls tools",
        6150 * _MB, 3268 * _MB, 3544 * _MB,
    ),
    Suggestion(
        "unsloth/Qwen3-4B-Instruct-2507-GGUF:Q4_K_M", "4B parameters, multilingual. Calls tools",
        2497 * _MB, 2497 * _MB, 2824 * _MB,
    ),
    Suggestion(
        "Qwen/Qwen3-8B-GGUF:Q4_K_M", "8B parameters, multilingual. Reasons before it answers, and calls tools",
        5028 * _MB, 5028 * _MB, 5355 * _MB,
    ),
    Suggestion(
        "ggml-org/gpt-oss-20b-GGUF:MXFP4", "21B parameters, 3.6B active. Reasons before it answers, and calls tools",
        12110 * _MB, 12110 * _MB, 12457 * _MB, active_share=0.22,
    ),
    Suggestion(
        "unsloth/Qwen3-30B-A3B-Instruct-2507-GGUF:Q4_K_M", "30B parameters, 3.3B active, multilingual. Calls tools",
        18557 * _MB, 18557 * _MB, 18866 * _MB, active_share=0.11,
    ),
)  # fmt: skip


def suggest(memory: int, offered: Collection[str] = ()) -> list[Suggestion]:
    """Returns a few models for this machine, apart from the `offered` ones. `memory` is what models may take."""
    chosen = choose(memory, free_disk(cache_root()), default_threads())
    return [one for one in chosen if not match_name(one.name, offered)]


def choose(memory: int, disk: int, cores: int) -> list[Suggestion]:
    """Returns the smallest model that suits such a machine, for a quick start, and the largest ones."""
    suitable = [
        one
        for one in SUGGESTIONS
        if one.memory <= _MEMORY_SHARE * memory
        and one.size + one.weights <= disk
        and one.active_share * one.weights <= cores * _BYTES_PER_CORE
    ]
    return suitable[:1] + suitable[1:][1 - _COUNT :]


def advice(url: str, memory: int, downloads_allowed: bool) -> str:
    """Tells the operator of a server without a chat model what to do next. `url` is the web page's."""
    command = "run stoker pull NAME in another terminal"
    if downloads_allowed:
        steps = f"open {url} and pull one there, or {command}."
    else:
        steps = f"{command}. To pull models from the web page at {url}, restart with --allow-downloads."
    return f"There is no chat model yet. To get one, {steps}\n{_listing(suggest(memory), memory)}"


def use_transcribe(model: str) -> str:
    """Tells a user who has given a speech model to another command what to do instead."""
    return f"{model} is a speech model; to use it, run: stoker transcribe {shell_quote(model)} FILE"


def _listing(suggestions: Sequence[Suggestion], memory: int) -> str:
    if not suggestions:
        disk = free_disk(cache_root())
        return f"No suggested model fits {format_size(memory)} of memory and {format_size(disk)} of free disk."
    entries = (
        f"  stoker pull {one.name}\n"
        f"      {one.description}. {format_size(one.size)} to download; needs {format_size(one.memory)} of memory"
        for one in suggestions
    )
    return "\n".join(["These models fit this machine:", *entries])
