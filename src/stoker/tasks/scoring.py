"""Scores whole continuations of one context, and turns the scores of labels into probabilities."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from stoker import portable_math
from stoker.checks import checked, countable, require
from stoker.errors import RequestError
from stoker.generation.frames import Choice, Reply
from stoker.generation.input.processor import InputProcessor, Prompt
from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.types import Chat, Raw, Request
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.protocol.prefixes import common_length

_Texts = Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1)]
_PLACEHOLDER = "x"  # It stands for the continuation while the conversation is rendered.


class Score(Struct, frozen=True, kw_only=True):
    """A continuation's log-probability, which is the sum over `token_ids`."""

    logprob: float
    token_ids: list[int]


def check_continuations(given: Any, name: str = "continuations") -> list[str]:
    return [countable(text, name) for text in checked(given, _Texts, name)]


def check_labels(given: Any) -> list[str]:
    labels = check_continuations(given, "labels")
    label, count = Counter(labels).most_common(1)[0]
    require(count == 1, "labels", f"has {label!r} more than once")
    return labels


def submit_continuations(pipeline: Pipeline, context: Request, continuations: list[str]) -> Completion:
    """Starts one choice for each continuation. `scores` reads the reply."""
    pipeline.input_processor.check_generates()
    return _submit(pipeline, context, continuations, "continuations", [])


def submit_labels(pipeline: Pipeline, context: Request, labels: list[str]) -> Completion:
    """Starts one choice for each label. `probabilities` reads the reply.

    The end of the reply is scored too. Otherwise a label would always beat the longer ones that begin with it.
    """
    pipeline.input_processor.check_generates()
    pipeline, context = pipeline.resolve_adapter(context)
    if not pipeline.end_tokens:
        raise RequestError("This model has no token that ends a reply, so use score", param="labels")
    return _submit(pipeline, context, labels, "labels", sorted(pipeline.end_tokens))


def scores(reply: Reply) -> list[Score]:
    return [
        Score(logprob=_logprob(choice), token_ids=[entry.token_id for entry in choice.logprobs[1:]])
        for choice in reply.choices
    ]


def probabilities(reply: Reply, labels: Sequence[str]) -> dict[str, float]:
    """Returns the probability that the whole reply is each label, given that it is one of them."""
    endings = [[_logprob(choice) + end for end in choice.token_ids_logprobs[-1]] for choice in reply.choices]
    best = max(map(max, endings))
    weights = [math.fsum(portable_math.exp(logprob - best) for logprob in logprobs) for logprobs in endings]
    total = math.fsum(weights)
    return {label: weight / total for label, weight in zip(labels, weights, strict=True)}


def _logprob(choice: Choice) -> float:
    return math.fsum(entry.logprob for entry in choice.logprobs if entry.logprob is not None)


def _submit(pipeline: Pipeline, context: Request, texts: list[str], name: str, end_ids: list[int]) -> Completion:
    inputs = pipeline.input_processor
    prepare = _chat_context if isinstance(context.prompt, Chat) else _text_context
    prompt, encode = prepare(inputs, context, texts, name)
    # A token may span the boundary, so each text is tokenized with the context. All are then scored from the first
    # token that any of them changes, which keeps their scores comparable.
    joined = list(map(encode, texts))
    shared = min(common_length(prompt.ids, ids[:-1]) for ids in joined)
    if not shared:
        joined = [[_start_token(pipeline), *ids] for ids in joined]
        shared = 1
    if (longest := max(map(len, joined))) > inputs.context:
        message = (
            f"This model's maximum context length is {inputs.context} tokens. However, the context and the longest "
            f"of the {name} have {longest} tokens."
        )
        raise RequestError(message, param=name, code="context_length_exceeded")
    request = replace(
        context,
        prompt=Raw([], echo=True, logprob_start=shared - 1),
        sampling={"max_tokens": 0, "logprobs": True},
        extra_outputs={"token_ids_logprob": end_ids},
    )
    # Tokens that count as `added` are not echoed, so the context is not decoded for each text.
    return pipeline.submit(request, prompts=[Prompt(ids, added=shared, images=prompt.images) for ids in joined])


def _text_context(
    inputs: InputProcessor, context: Request, texts: list[str], name: str
) -> tuple[Prompt, Callable[[str], list[int]]]:
    """Returns the context's prompt, and a function that tokenizes the context with a continuation."""
    assert isinstance(context.prompt, Raw)
    (text,) = context.prompt.prompts
    assert isinstance(text, str)
    with_bos = inputs.tokenizer.with_bos
    return Prompt(with_bos(inputs.encode(text, "context"))), lambda more: with_bos(inputs.encode(text + more, name))


def _chat_context(
    inputs: InputProcessor, context: Request, texts: list[str], name: str
) -> tuple[Prompt, Callable[[str], list[int]]]:
    """Like `_text_context`. The prompt ends where the reply's content begins, after any empty reasoning."""
    chat = context.prompt
    assert isinstance(chat, Chat)
    *earlier, reply = chat.messages if chat.continues else [*chat.messages, {"role": "assistant", "content": ""}]
    thinking = False if chat.thinking is None and not chat.reasoning_effort else chat.thinking
    messages = [*earlier, reply | {"content": reply["content"] + _PLACEHOLDER}]
    chat = replace(chat, messages=messages, continues=True, thinking=thinking)
    text = ""

    def encode_context(rendered: str) -> list[int]:
        nonlocal text
        text = rendered.removesuffix(_PLACEHOLDER)
        return inputs.encode(text, "messages", marked=True)

    room = max(len(one.encode()) for one in texts)  # A token has at least one byte.
    (prompt,) = inputs.prompts(replace(context, prompt=chat, sampling={"max_tokens": room}), encode_context)
    head, tail = _split_at_last_control(inputs.tokenizer, prompt.ids, text)
    # A reply begins with a space after a heading such as "Assistant:", and with a tokenizer that adds one to any text.
    spaced = (text.endswith(":") or inputs.tokenizer.adds_space) and not (reply["content"] or text[-1:].isspace())

    def encode(more: str) -> list[int]:
        space = " " if spaced and not more[0].isspace() else ""
        return head + inputs.encode(tail + space + more, name, marked=True)

    return prompt, encode


def _split_at_last_control(tokenizer: Tokenizer, ids: list[int], marked: str) -> tuple[list[int], str]:
    """Returns the ids before the last control token, and the text from there on. Only that must be tokenized again."""
    tail = marked[tokenizer.controls.last_marker(marked) :]
    tail_ids = tokenizer.encode_marked(tail)
    head = ids[: len(ids) - len(tail_ids)]
    return (head, tail) if head + tail_ids == ids else ([], marked)


def _start_token(pipeline: Pipeline) -> int:
    """The first token of a text needs one before it. A model without BOS saw documents separated by EOS."""
    tokenizer = pipeline.input_processor.tokenizer
    if text := tokenizer.named_tokens.get("bos_token") or tokenizer.named_tokens.get("eos_token"):
        return tokenizer.encode(text)[-1]
    raise RequestError("context must not be empty, since this model has neither BOS nor EOS", param="context")
