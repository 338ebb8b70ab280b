"""The stored records. `Content` is a file format: fields may be added, but never renamed or redefined."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

from stoker.block_files import MediaRun

Message = dict[str, Any]
Kind = Literal["session", "response"]  # a stored response is a session too, but has a lower claim to space
ROOT = "root"  # the rid (turn id) for the start of a session


class Content(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Everything in a turn except its token ids."""

    model: str
    tokenizer: str  # the vocabulary hash
    prompt_tokens: int  # the turn's later tokens are its reply
    sampling: dict[str, Any]  # with the seed that was used
    constraint: dict[str, Any] | None = None
    offset: int | None = None  # how many of the parent's tokens it follows, if not all
    resumes: bool = False  # it continues the parent's reply, and `reply` holds both parts
    cache_salt: str = ""
    media: list[MediaRun] = []  # the token ranges of images, including those of earlier turns

    prompt: str | list[int] | None = None  # a raw turn's new input

    chat: dict[str, Any] | None = None  # a chat turn's tools and options
    instructions: str | None = None  # a system message for this turn alone
    messages: list[Message] = []  # a chat turn's new messages, with each image as a data URL
    parent_reply: Message | None = None  # the parent's reply, truncated at `offset`
    rendered: tuple[int, str] | None = None  # the length and the digest of the prompt's text
    omits_images: bool = False  # its prompt has a note in place of each image of the earlier turns

    reply: Message = {}
    finish_reason: str = ""
    warnings: list[dict[str, Any]] = []
    attachment: Any = None  # whatever the dialect needs to show this turn again


class Turn(Struct, frozen=True, kw_only=True):
    """A turn's tokens are the first `shared` tokens of its parent, followed by `added`."""

    rid: str
    parent: str | None
    created: float
    shared: int
    added: list[int]
    content: Content


class SessionInfo(Struct, frozen=True):
    id: str
    created: float
    updated: float
    newest: str | None  # a turn's rid
    forked_at: str | None
    title: str | None = None
    title_damaged: bool = False  # it has a title that cannot be read


class Idempotency(NamedTuple):
    key: str  # the client's Idempotency-Key
    request: str  # a digest of the request


class SavedReply(NamedTuple):
    """The HTTP reply that a retry gets."""

    status: int
    headers: list[tuple[str, str]]
    body: bytes


class Erased(NamedTuple):
    """A deleted turn's whole sequence, of which surviving turns still use the first `keep` tokens."""

    tokenizer: str
    token_ids: list[int]
    keep: int
    cache_salt: str = ""
    media: tuple[MediaRun, ...] = ()


def tokens_of(path: list[Turn]) -> list[int]:
    """Returns the last turn's prompt and reply. `path` starts at the root."""
    tokens: list[int] = []
    for turn in path:
        tokens[turn.shared :] = turn.added
    return tokens
