"""What the store keeps. `Content` is a file format: its fields may gain company, but never a new name or meaning."""

from typing import Any, NamedTuple

from msgspec import Struct

from stoker.block_files import MediaRun

Message = dict[str, Any]
ROOT = "root"  # as a rid, the place before a session's first turn


class Content(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All of a turn that a user or the model wrote, its token ids aside."""

    model: str
    tokenizer: str  # a fingerprint of its vocabulary
    prompt_tokens: int  # the turn's later tokens are its reply
    sampling: dict[str, Any]  # with the seed that was used
    constraint: dict[str, Any] | None = None
    offset: int | None = None  # the tokens of its parent that it went on from, if not all
    resumes: bool = False  # it goes on with its parent's reply, and `reply` is the whole of it
    cache_salt: str = ""  # what its pages were cached under
    media: list[MediaRun] = []  # where its tokens, also those of earlier turns, stand for pictures

    prompt: str | list[int] | None = None  # what was new in a raw turn

    chat: dict[str, Any] | None = None  # a chat turn's tools and switches
    instructions: str | None = None  # a system message for this turn alone
    messages: list[Message] = []  # what was new in a chat turn, with each image as a data URL
    parent_reply: Message | None = None  # what `offset` left of the reply before
    rendered: tuple[int, str] | None = None  # the length and the digest of the prompt's text

    reply: Message = {}
    finish_reason: str = ""
    attachment: Any = None  # whatever the dialect needs to show this turn again


class Turn(Struct, frozen=True, kw_only=True):
    """Its tokens are the first `shared` of its parent's, and then `added`."""

    rid: str
    parent: str | None
    created: float
    shared: int
    added: list[int]
    content: Content


class SessionInfo(Struct, frozen=True, kw_only=True):
    id: str
    created: float
    updated: float
    newest: str | None  # a turn's rid
    forked_at: str | None


class Erased(NamedTuple):
    """A deleted turn's whole sequence, of which surviving turns still use the first `keep` tokens."""

    tokenizer: str
    token_ids: list[int]
    keep: int
    cache_salt: str = ""
    media: tuple[MediaRun, ...] = ()


def tokens_of(path: list[Turn]) -> list[int]:
    """The prompt and reply of the last turn of a path from the root."""
    tokens: list[int] = []
    for turn in path:
        tokens[turn.shared :] = turn.added
    return tokens


def common_length(one: list[int], other: list[int]) -> int:
    shorter = min(len(one), len(other))
    if one[:shorter] == other[:shorter]:
        return shorter
    return next(index for index in range(shorter) if one[index] != other[index])
