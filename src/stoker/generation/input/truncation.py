"""Chooses the old turns to drop from a conversation that has outgrown the context.

A cut depends only on the messages before it. A conversation that grows therefore keeps its cut, and its cached prefix,
until it overflows again.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate, groupby, takewhile
from typing import NamedTuple

from msgspec.structs import replace

from stoker.generation.request.deferred_tools import list_tools_defined_in
from stoker.generation.request.types import Chat
from stoker.images.input import Parts
from stoker.request_warnings import collect_warnings, warn
from stoker.text.template import SYSTEM_ROLES, Message

# These estimates only space the cuts. Whether a conversation fits is decided by rendering it.
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_IMAGE = 256


class _Cut(NamedTuple):
    """Keeps the first `head` messages, those in `opening`, and all from `start` on."""

    head: int  # the system prompt
    start: int
    opening: range = range(0)  # what the user asked, if `start` is among the tool rounds that answer it

    def apply(self, chat: Chat) -> Chat:
        messages = chat.messages
        kept = [*messages[: self.head], *(messages[index] for index in self.opening), *messages[self.start :]]
        return replace(list_tools_defined_in(chat, messages[self.head : self.start]), messages=kept)


def drop_oldest(
    chat: Chat, limit: int, context: int, prompt_length: Callable[[Chat], int], count_tokens: Callable[[str], int]
) -> Chat:
    """Makes the first cut that leaves at most `limit` tokens.

    If no cut does, the reply gets at least half of the room that the last cut would leave.
    """
    messages = chat.messages
    system = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    head = len(system)
    shown = [_estimate(message, count_tokens) for message in messages]
    reasoning = (count_tokens(one["reasoning_content"]) if "reasoning_content" in one else 0 for one in messages)
    positions = [0, *accumulate(map(sum, zip(shown, reasoning, strict=True)))]
    # Rendering a long history is slow, so no cut is tried that clearly keeps too much, even without its reasoning.
    earliest = len(messages) - bisect_left(list(accumulate(reversed(shown))), 2 * context)

    @cache
    def length_after(cut: _Cut) -> int:
        return prompt_length(cut.apply(chat))

    with collect_warnings():  # Only the prompt that is served may warn.
        if earliest <= head and length_after(_Cut(head, head)) <= limit:
            return chat
        room = context - prompt_length(replace(chat, messages=[*system, {"role": "user", "content": "?"}]))
        cuts = [_Cut(head, head), *_cuts(messages, head, positions, step=room // 2)]
        cuts = [cut for cut in cuts if cut.start >= earliest] or cuts[-1:]
        shortest = length_after(cuts[-1])
        most = limit if shortest <= limit else (shortest + context) // 2
        cut = cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: length_after(cut) <= most)]
    truncated = cut.apply(chat)
    if dropped := len(messages) - len(truncated.messages):
        message = f"{dropped} of the oldest messages had to be dropped to fit the context of {context} tokens"
        warn("truncated_input", "messages", message)
    return truncated


def _estimate(message: Message, count_tokens: Callable[[str], int]) -> int:
    """Leaves out the reasoning, which the template may drop."""
    parts = message["content"] if isinstance(message["content"], Parts) else [message["content"]]
    texts = [part for part in parts if isinstance(part, str)]
    calls = [str(call["function"]) for call in message.get("tool_calls", ())]
    return _TOKENS_PER_MESSAGE + count_tokens("".join(texts + calls)) + _TOKENS_PER_IMAGE * (len(parts) - len(texts))


def _cuts(messages: list[Message], head: int, positions: list[int], step: int) -> list[_Cut]:
    """Returns cuts in order: one about every `step` tokens, and then every boundary after the last of those.

    A cut falls where a user's turn begins. It falls between tool rounds only in a turn that is longer than a step, or
    in the last one. `positions` has the number of tokens before each message.
    """

    def spans_a_step(first: int, end: int) -> bool:
        return positions[end] - positions[first] >= step

    spaced = [_Cut(head, head)]
    remaining: list[_Cut] = []
    for cut in _boundaries(messages, head, spans_a_step):
        while remaining and remaining[-1].opening and not cut.opening:  # A short turn that has ended is dropped whole.
            remaining.pop()
        remaining.append(cut)
        if spans_a_step(spaced[-1].start, cut.start) and (not cut.opening or spans_a_step(cut.opening.stop, cut.start)):
            spaced.append(cut)
            remaining = []
    return spaced[1:] + remaining


def _boundaries(messages: list[Message], head: int, spans_a_step: Callable[[int, int], bool]) -> Iterator[_Cut]:
    """Yields each cut that keeps calls with their results. Consecutive user messages are one turn, up to a step."""
    spoken = (index for index, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES)
    runs = [(role, list(indexes)) for role, indexes in groupby(spoken, lambda index: messages[index]["role"])]
    roles = [role for role, _indexes in runs]
    turn_start, opening = head, range(0)
    for (role, indexes), previous, following in zip(runs, [None, *roles], [*roles[1:], None], strict=False):
        if role == "user" and following != "tool":  # A user may speak between a call and its result.
            for index in indexes:
                if (previous and index == indexes[0]) or spans_a_step(turn_start, index):
                    turn_start, opening = index, range(0)
                    yield _Cut(head, index)
        elif role == "assistant":
            opening = opening or range(turn_start, indexes[0])
            if previous == "tool":
                yield _Cut(head, indexes[0], opening)
