"""Chooses the old turns to drop from a conversation that has outgrown the context.

A cut depends only on the messages before it. A conversation that grows therefore keeps its cut, and its cached prefix,
until it overflows again.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cache
from itertools import accumulate, groupby, takewhile
from operator import itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from stoker.generation.request.types import Chat
from stoker.images.input import Parts
from stoker.request_warnings import collect_warnings, warn
from stoker.text.template import Message

# These estimates only space the cuts. Whether a conversation fits is decided by rendering it.
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_IMAGE = 256
_SYSTEM_ROLES = ("system", "developer")


class _Cut(NamedTuple):
    """Keeps the first `head` messages, those in `opening`, and all from `start` on."""

    head: int  # the system prompt
    start: int
    opening: range = range(0)  # what the user asked, if `start` is among the tool rounds that answer it

    def apply(self, messages: list[Message]) -> list[Message]:
        return [*messages[: self.head], *(messages[index] for index in self.opening), *messages[self.start :]]


def drop_oldest(
    chat: Chat, limit: int, context: int, prompt_length: Callable[[Chat], int], count_tokens: Callable[[str], int]
) -> Chat:
    """Makes the first cut that leaves at most `limit` tokens.

    If no cut does, the reply gets at least half of the room that the last cut would leave.
    """
    messages = chat.messages
    system = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))
    whole = _Cut(len(system), len(system))

    @cache
    def length_after(cut: _Cut) -> int:
        return prompt_length(replace(chat, messages=cut.apply(messages)))

    with collect_warnings():  # Only the prompt that is served may warn.
        if length_after(whole) <= limit:
            return chat
        room = context - prompt_length(replace(chat, messages=[*system, {"role": "user", "content": "?"}]))
        sizes = [_estimate(message, count_tokens) for message in messages]
        cuts = [whole, *_cuts(messages, len(system), sizes, step=room // 2)]
        shortest = length_after(cuts[-1])
        most = limit if shortest <= limit else (shortest + context) // 2
        cut = cuts[bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: length_after(cut) <= most)]
    kept = cut.apply(messages)
    if dropped := len(messages) - len(kept):
        message = f"{dropped} of the oldest messages had to be dropped to fit the context of {context} tokens"
        warn("truncated_input", "messages", message)
    return replace(chat, messages=kept)


def _estimate(message: Message, count_tokens: Callable[[str], int]) -> int:
    parts = message["content"] if isinstance(message["content"], Parts) else [message["content"]]
    texts = [part for part in parts if isinstance(part, str)]
    calls = [str(call["function"]) for call in message.get("tool_calls", ())]
    tokens = count_tokens("".join([*texts, *calls, message.get("reasoning_content", "")]))
    return _TOKENS_PER_MESSAGE + tokens + _TOKENS_PER_IMAGE * (len(parts) - len(texts))


def _cuts(messages: list[Message], head: int, sizes: list[int], step: int) -> list[_Cut]:
    """Returns cuts in order: one about every `step` tokens, and then every boundary after the last of those.

    A cut falls where a user's turn begins. It falls between tool rounds only in a turn that is longer than a step, or
    in the last one.
    """
    positions = [0, *accumulate(sizes)]
    found: list[_Cut] = []
    remaining: list[_Cut] = []
    position = positions[head]
    for cut in _boundaries(messages, head):
        if not cut.opening:  # The earlier turns are complete, and are dropped whole.
            remaining = [earlier for earlier in remaining if not earlier.opening]
        remaining.append(cut)
        in_short_turn = cut.opening and positions[cut.start] - positions[cut.opening.stop] < step
        if positions[cut.start] - position >= step and not in_short_turn:
            found.append(cut)
            position, remaining = positions[cut.start], []
    return found + remaining


def _boundaries(messages: list[Message], head: int) -> Iterator[_Cut]:
    """Yields each cut that keeps calls with their results."""
    spoken = ((one["role"], index) for index, one in enumerate(messages) if one["role"] not in _SYSTEM_ROLES)
    runs = [next(run) for _role, run in groupby(spoken, itemgetter(0))]  # the first of each run of one role
    roles = [role for role, _index in runs]
    turn_start, opening = head, range(0)
    for (role, index), previous, following in zip(runs, [None, *roles], [*roles[1:], None], strict=False):
        if role == "user" and previous and following != "tool":  # A user may speak between a call and its result.
            turn_start, opening = index, range(0)
            yield _Cut(head, index)
        elif role == "assistant":
            opening = opening or range(turn_start, index)
            if previous == "tool":
                yield _Cut(head, index, opening)
