"""In-memory sessions for frontends that keep none. A session's first request creates it."""

from array import array
from contextlib import suppress
from typing import NamedTuple

from cachetools import Cache, LRUCache
from msgspec.structs import replace

from stoker.checks import require, require_absent
from stoker.protocol.request import GenerationRequest

_MAX_TOKENS = 1 << 23
_TURN_OVERHEAD = 256  # Each turn counts as this many more tokens, which bounds the number of turns.
_MAX_ID_LENGTH = 256


class _Turn(NamedTuple):
    ancestors: frozenset[str]
    tokens: "array[int]"  # the whole prompt and output

    def size(self) -> int:
        return len(self.tokens) + 8 * len(self.ancestors) + _TURN_OVERHEAD


class SessionTable:
    def __init__(self, max_tokens: int = _MAX_TOKENS) -> None:
        self._turns = LRUCache[tuple[str, str], _Turn](max_tokens, _Turn.size)  # by session id and request id
        self._live: dict[str, tuple[str, frozenset[str]]] = {}  # each live request's session id and ancestors

    def expand(self, request: GenerationRequest) -> GenerationRequest:
        """Returns the request with the earlier turn's tokens before its prompt, or raises RequestError."""
        if (place := request.session) is None:
            return request
        require_absent(request, ("input_embeds", "images"), where=" in a session")
        require(len(place.id) + len(request.rid) <= _MAX_ID_LENGTH, "session", "has too long an id")
        turn = None if place.rid is None else self._turns.get((place.id, place.rid))
        require(place.rid is None or turn is not None, "session", "names a request that is unknown or expired")
        earlier = turn.tokens if turn else array("I")
        require(0 <= (place.offset or 0) <= len(earlier), "session", f"has an offset outside 0 to {len(earlier)}")
        return replace(request, prompt_ids=[*earlier[: place.offset or None], *request.prompt_ids])

    def open(self, request: GenerationRequest) -> None:
        """Call this once an expanded request has passed validation."""
        if (place := request.session) is None:
            return
        ancestors = frozenset() if place.rid is None else self._turns[place.id, place.rid].ancestors | {place.rid}
        if place.replace:
            for key in [key for key in self._turns if key[0] == place.id]:
                # Reading through the base class does not count as a use of the turn.
                if ancestors <= Cache.__getitem__(self._turns, key).ancestors:
                    del self._turns[key]
            for rid, (session, theirs) in list(self._live.items()):
                if session == place.id and ancestors <= theirs:
                    del self._live[rid]
        self._live[request.rid] = place.id, ancestors

    def close(self, rid: str, tokens: list[int]) -> None:
        if rid in self._live:
            session, ancestors = self._live.pop(rid)
            with suppress(ValueError):  # The turn is larger than the whole table.
                self._turns[session, rid] = _Turn(ancestors, array("I", tokens))
