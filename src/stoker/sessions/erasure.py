"""Works out which token sequences a transaction erased, so that their KV blocks can be erased too.

Nothing here trusts a checksum or raises for damage: a damaged turn gives whatever can still be read from it.
"""

import re
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from stoker.block_files import MediaRun
from stoker.sessions.records import Erased, Turn

_STORED = """
    SELECT parent, CAST(shared AS INTEGER), CAST(added AS BLOB), CAST(content AS BLOB)
    FROM turns LEFT JOIN contents USING (rid) WHERE rid = ?
"""
_FIELD = re.compile(rb'"(?:tokenizer|cache_salt)":"(?:[^"\\]|\\.){0,8192}"|"media":\[[][,\d]*\]')


class _BlockKeyFields(msgspec.Struct):
    """The fields of `Content` that select a turn's KV blocks."""

    tokenizer: str = ""
    cache_salt: str = ""
    media: tuple[MediaRun, ...] = ()

    def __post_init__(self) -> None:
        """A damaged number may not fit into a block's key."""
        self.media = tuple(run for run in self.media if all(0 <= number < 1 << 64 for number in run))


class _Tokens(NamedTuple):
    parent: str | None
    shared: int
    added: bytes  # as stored, which takes a tenth of the memory of a list
    fields: _BlockKeyFields

    @property
    def length(self) -> int:
        return self.shared + len(self.added) // 4


class Erasure:
    def __init__(self) -> None:
        self._turns: dict[str | None, _Tokens] = {}  # the erased turns and their ancestors
        self._erased: dict[str, None] = {}

    def add_stored(self, db: sqlite3.Connection, rid: str) -> None:
        """Call it before the turn is deleted."""
        self._erased[rid] = None
        self._load(db, rid)

    def add_unstored(self, db: sqlite3.Connection, turn: Turn) -> None:
        self._erased[turn.rid] = None
        fields = _BlockKeyFields(turn.content.tokenizer, turn.content.cache_salt, tuple(turn.content.media))
        added = struct.pack(f"<{len(turn.added)}I", *turn.added)
        self._turns[turn.rid] = _Tokens(turn.parent, turn.shared, added, fields)
        self._load(db, turn.parent)

    def sequences(self) -> Iterator[Erased]:
        """Yields the sequence of each erased turn, unless an erased child only extends it. It needs no transaction.

        Each cache salt has its own KV blocks, and a surviving turn keeps only those of its own salt.
        """
        extended = set()
        for child in (self._turns[rid] for rid in self._erased if rid in self._turns):
            parent = self._turns.get(child.parent)
            if parent and (parent.length, parent.fields.cache_salt) == (child.shared, child.fields.cache_salt):
                extended.add(child.parent)
        for rid in reversed(self._erased):
            if rid in self._turns and rid not in extended:
                yield self._sequence(rid)

    def _sequence(self, tip: str) -> Erased:
        """Walks up from `tip`, filling in the tokens from the last to the first."""
        last = self._turns[tip]
        parts, keep, seen = [], 0, set()
        end = last.length  # the tokens before it are still to be found
        rid: str | None = tip
        while end and rid not in seen and (turn := self._turns.get(rid)):
            seen.add(rid)
            if rid not in self._erased and turn.fields.cache_salt == last.fields.cache_salt:
                keep = max(keep, end)
            parts.append(turn.added[: 4 * max(0, end - turn.shared)])
            rid, end = turn.parent, min(end, turn.shared)
        data = b"".join(reversed(parts))
        tokens = list(struct.unpack_from(f"<{len(data) // 4}I", data))
        return Erased(last.fields.tokenizer, tokens, keep, last.fields.cache_salt, last.fields.media)

    def _load(self, db: sqlite3.Connection, rid: str | None) -> None:
        while rid not in self._turns and (row := db.execute(_STORED, (rid,)).fetchone()):
            parent, shared, added, content = row
            self._turns[rid] = _Tokens(parent, shared or 0, added or b"", _block_key_fields(content or b""))
            rid = parent


def _block_key_fields(content: bytes) -> _BlockKeyFields:
    with suppress(msgspec.DecodeError, ValueError):
        return msgspec.json.decode(content, type=_BlockKeyFields)
    with suppress(msgspec.DecodeError, ValueError):  # the first of each name wins, since later ones are a client's
        return msgspec.json.decode(b"{%b}" % b",".join(reversed(_FIELD.findall(content))), type=_BlockKeyFields)
    return _BlockKeyFields()
