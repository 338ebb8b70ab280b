import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import asdict

from stoker.cli.commands import prepare_process
from stoker.cli.commands.flags import ModelName, with_engine_flags
from stoker.cli.ui.terminal import decode, sanitize
from stoker.errors import StokerError
from stoker.options import EngineOptions

if TYPE_CHECKING:
    from stoker.cli.references import Reference
    from stoker.generation.frames import Logprob
    from stoker.library.model import Model

# Prose, numbers, code and several scripts, since tokenizers differ in each.
_TEXT = """The ferry leaves at 7:45 and takes 25 minutes, so it arrives at 8:10. It doesn't run on Sundays.
A ticket costs $12.50, and last year 1,204,377 people bought one.

def crossing_minutes(distance_km: float, speed_kmh: float) -> float:
    if speed_kmh <= 0:
        raise ValueError("the speed must be positive")
    return 60 * distance_km / speed_kmh

Le bac part tous les matins. Die Fähre fährt jeden Morgen. Паром ходит каждый день. 渡轮每天早上出发。

The history of the crossing begins"""


@with_engine_flags
def compare(
    model: ModelName,
    *,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="What the reference runs. Default: the same model.")
    ] = None,
    file: Annotated[Path | None, typer.Option("--file", metavar="FILE", help="A text to use as the prompt.")] = None,
    max_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens to generate after the prompt.")] = 64,
    options: EngineOptions,
) -> None:
    """Compare tokens and logprobs with llama.cpp or transformers."""
    from stoker.cli.commands.loading import load
    from stoker.cli.references import open_reference
    from stoker.models.hub.locate import locate
    from stoker.models.hub.suggestions import use_transcribe
    from stoker.models.reader import open_checkpoint
    from stoker.models.speech import transcribes

    if not (text := decode(file.read_bytes(), str(file)) if file else _TEXT):
        raise StokerError(f"{file} is empty")
    prepare_process(logging.WARNING)
    theirs = locate(reference or model)
    if theirs.adapter or (options.lora and not reference):
        raise StokerError("the reference applies no adapter; name a model that has it merged in with --reference")
    if transcribes(checkpoint := open_checkpoint(theirs.path)):
        raise StokerError(use_transcribe(theirs.name))
    other = open_reference(checkpoint)
    with _failures_of(other):
        their_prompt = other.tokenize(text)
    # The engine ends before the reference loads, so that only one of them takes memory.
    with load(model, **asdict(options)) as loaded:
        prompt = loaded.tokenize(text, add_bos=True)
        reply = loaded.complete(
            prompt, echo=True, max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=True, top_logprobs=1
        ).result()
        print(f"Reference    {other.name}")
        print(f"Tokenizer    {_compare_prompts(loaded, prompt, their_prompt)}", flush=True)
    with _failures_of(other):
        _compare_logprobs(reply.logprobs, other, len(prompt))


@contextmanager
def _failures_of(reference: "Reference") -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except Exception as error:  # These libraries raise all kinds.
        raise StokerError(f"{reference.name} cannot run this model: {error}") from None


def _compare_prompts(model: "Model", ours: list[int], theirs: list[int]) -> str:
    if ours == theirs:
        return f"the same {len(ours)} tokens"
    at = next(at for at in range(len(ours) + 1) if ours[at : at + 1] != theirs[at : at + 1])
    text = sanitize(repr(model.detokenize(ours[at : at + 4])))
    return f"differs from token {at}, at {text}: {ours[at : at + 4]} against {theirs[at : at + 4]}"


def _compare_logprobs(ours: "list[Logprob]", reference: "Reference", prompt_length: int) -> None:
    """The reference reads Stoker's tokens, so one different choice does not spoil the later positions."""
    import numpy as np

    errors, same_top = [], []
    for token, row in zip(ours[1:], reference.logits([token.token_id for token in ours[:-1]]), strict=True):
        errors.append(abs(row[token.token_id] - np.logaddexp.reduce(row, dtype=np.float64) - (token.logprob or 0)))
        same_top.append(int(row.argmax()) == token.top[0].token_id)
    generated = same_top[prompt_length - 1 :]
    print(f"Logprobs     differ by {np.mean(errors):.4f} on average, and by at most {max(errors):.4f}")
    print(f"Top token    the same at {sum(same_top)} of {len(same_top)} positions")
    print(f"Greedy text  the same for {[*generated, False].index(False)} of {len(generated)} tokens")
