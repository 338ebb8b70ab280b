"""The wire's sessions, for frontends that keep none of their own. They are in memory, and the oldest are dropped."""

from array import array
from collections import OrderedDict
from typing import NamedTuple

from msgspec.structs import replace

from stoker.engine.serving.refusals import require, require_absent
from stoker.wire.messages import GenerateRequest, SessionParams

_MOST_TOKENS = 1 << 23
_TURN_OVERHEAD = 256  # in tokens, so that the number of turns is bounded too
_LONGEST_NAME = 256


class _Turn(NamedTuple):
    ancestors: frozenset[str]
    tokens: "array[int]"  # its whole prompt and output


class SessionTable:
    """A session exists from its first request on."""

    def __init__(self, most_tokens: int = _MOST_TOKENS) -> None:
        self._room = most_tokens
        self._turns: OrderedDict[tuple[str, str], _Turn] = OrderedDict()  # by session and request, oldest first
        self._open: dict[str, tuple[str, frozenset[str]]] = {}  # the session and ancestors of each live request

    def expand(self, request: GenerateRequest) -> GenerateRequest:
        """The request with its whole prompt. Raises RequestError."""
        if (place := request.session_params) is None or place.id is None:
            require(place is None or place.rid is None, "session_params", "needs an id beside its rid")
            return request
        require_absent(request, ("input_embeds", "multimodal_inputs"), where=" with session_params")
        require(len(place.id) + len(str(request.rid)) <= _LONGEST_NAME, "session_params", "has too long an id")
        turn = None if place.rid is None else self._turns.get((place.id, place.rid))
        require(place.rid is None or turn is not None, "session_params", "names a request that is unknown or expired")
        earlier = turn.tokens if turn else array("I")
        require(
            0 <= (place.offset or 0) <= len(earlier), "session_params", f"has an offset outside 0 to {len(earlier)}"
        )
        tokens = [*earlier[: place.offset or None], *(request.input_ids or ())]
        return replace(request, input_ids=tokens, input_ids_unpadded=None)

    def open(self, rid: str, place: SessionParams | None) -> None:
        """The request that was just expanded will be served."""
        if place is None or (session := place.id) is None:
            return
        ancestors: frozenset[str] = frozenset()
        if place.rid is not None:
            self._turns.move_to_end((session, place.rid))
            ancestors = self._turns[session, place.rid].ancestors | {place.rid}
        if place.replace:
            for key in [key for key, turn in self._turns.items() if key[0] == session and ancestors <= turn.ancestors]:
                self._drop(key)
            self._open = {r: at for r, at in self._open.items() if not (at[0] == session and ancestors <= at[1])}
        self._open[rid] = session, ancestors

    def close(self, rid: str, tokens: list[int]) -> None:
        if rid in self._open:
            session, ancestors = self._open.pop(rid)
            self._drop((session, rid))
            self._turns[session, rid] = turn = _Turn(ancestors, array("I", tokens))
            self._room -= _size(turn)
            while self._room < 0:
                self._drop(next(iter(self._turns)))

    def _drop(self, key: tuple[str, str]) -> None:
        if turn := self._turns.pop(key, None):
            self._room += _size(turn)


def _size(turn: _Turn) -> int:
    return len(turn.tokens) + 8 * len(turn.ancestors) + _TURN_OVERHEAD
