"""One choice's rows of token ids, turned into deltas."""

import secrets
import string
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from stoker.generation.frames import Delta, FinishReason, Logprob, ToolCallDelta
from stoker.generation.input.processor import Prompt
from stoker.generation.request.types import Chat, Raw, Request
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.text.calls import ParserEvent
from stoker.text.history import PLAIN_ID
from stoker.text.parser import ParserConfig, ReplyParser
from stoker.text.stops import StopScanner
from stoker.text.utf8 import Utf8Stream
from stoker.wire.rows import Row
from stoker.wire.tensors import read_tensor

_ORDER = {"reasoning": 0, "text": 1, "call": 2, "arguments": 2}  # within one delta


class Splitter:
    def __init__(self, expected: ParserConfig, stops: Iterable[str]) -> None:
        self.parser = ReplyParser(expected)
        self.stops = StopScanner(stops)
        self.text = Utf8Stream()
        self.call_count = 0
        self._reasoning = Utf8Stream()
        self._arguments = Utf8Stream()
        self._used_ids = set(expected.used_ids)
        self._events: list[ParserEvent] = []

    def add(self, events: list[ParserEvent], *, armed: bool) -> None:
        """Stop strings apply to content only, and only when `armed`."""
        for event in events:
            if self.stops.match is not None:
                break
            if event.kind == "text":
                self._events.append(ParserEvent("text", self.stops.feed(event.data, armed=armed)))
            else:
                self._events += [ParserEvent("text", self.stops.flush()), event]

    def take(self, *, final: bool = False) -> list[dict[str, Any]]:
        """What has been added, as the fields of one or more deltas."""
        if final:
            self._events.append(ParserEvent("text", self.stops.flush()))
        events, self._events = [event for event in self._events if event.data], []
        parts: list[dict[str, Any]] = [{}]
        reached = 0
        for order, run in groupby(events, lambda event: _ORDER[event.kind]):
            if order < reached:
                parts.append({})
            reached = order
            if order == _ORDER["call"]:
                parts[-1]["tool_calls"] = self._calls(run)
                continue
            data = b"".join(event.data for event in run)
            if order == _ORDER["text"]:
                parts[-1] |= {"data": data, "text": self.text.feed(data)}
            else:
                parts[-1]["reasoning"] = self._reasoning.feed(data)
        if final:
            self._add_unfinished_characters(parts[-1])
        return parts

    def _add_unfinished_characters(self, part: dict[str, Any]) -> None:
        for name, stream in (("reasoning", self._reasoning), ("text", self.text)):
            part[name] = part.get(name, "") + stream.feed(b"", final=True)
        if rest := self._arguments.feed(b"", final=True):
            part.setdefault("tool_calls", []).append(ToolCallDelta(index=self.call_count - 1, arguments=rest))

    def _calls(self, events: Iterable[ParserEvent]) -> list[ToolCallDelta]:
        deltas = []
        for kind, run in groupby(events, lambda event: event.kind):
            if kind == "call":
                deltas += [self._open(call) for call in run]
            elif arguments := self._arguments.feed(b"".join(event.data for event in run)):
                deltas.append(ToolCallDelta(index=self.call_count - 1, arguments=arguments))
        return deltas

    def _open(self, call: ParserEvent) -> ToolCallDelta:
        # The model's own id, sent back, keeps the prompt the same as what it wrote.
        call_id = call.id.decode(errors="replace")
        while call_id in self._used_ids or not PLAIN_ID.fullmatch(call_id):
            call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self._used_ids.add(call_id)
        self._arguments = Utf8Stream()
        self.call_count += 1
        return ToolCallDelta(index=self.call_count - 1, id=call_id, name=call.data.decode(errors="replace"))


_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_FINISH_REASONS: dict[str, FinishReason] = {"stop": "stop", "length": "length", "abort": "aborted"}


class OutputProcessor:
    """Gives each token its own deltas, so nothing downstream depends on how the engine groups tokens into rows."""

    def __init__(self, index: int, request: Request, prompt: Prompt, tokenizer: Tokenizer) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._echo = prompt if isinstance(request.prompt, Raw) and request.prompt.echo else None
        # A reply in a chat is a text of its own; a raw completion or a begun message continues its prompt's.
        self._strip_space = (
            tokenizer.adds_space and isinstance(request.prompt, Chat) and not prompt.parser_config.continued
        )
        self._min_tokens = request.sampling.get("min_tokens") or 0
        stop = request.sampling.get("stop") or ()
        self._splitter = Splitter(prompt.parser_config, [stop] if isinstance(stop, str) else stop)
        self._offsets = Utf8Stream()  # sees each token at once, also those that are held back
        self.token_count = self.reasoning_count = 0
        for token in prompt.resumed:
            self._offsets.feed(self._read(token, armed=False))
        self._splitter.take()

    @property
    def stopped(self) -> bool:
        """A stop string has matched. Later tokens are dropped."""
        return self._splitter.stops.match is not None

    def feed(self, row: Row) -> list[Delta]:
        deltas = []
        if self._echo and (row.token_ids or row.finish_reason or row.prompt_logprobs):
            deltas.append(self._echo_delta(self._echo, row))
            self._echo = None

        matched = (row.finish_details or {}).get("matched")
        origin: dict[str, Any] = {}  # the token whose deltas are still to be taken
        for position, token in enumerate(row.token_ids):
            if self.stopped:
                break
            if origin:
                deltas += self._take(origin)
            ends = token == matched and position == len(row.token_ids) - 1
            piece = self._read(token, armed=self.token_count >= self._min_tokens, ends=ends)
            origin = {"token_ids": [token]}
            if row.logprobs:
                top = (row.top_ids[position], row.top_logprobs[position]) if row.top_ids else ((), ())
                origin["logprobs"] = [self._logprob(token, piece, row.logprobs[position], *top)]

        if row.finish_reason:
            reason = self._finish(row.finish_reason)
            deltas += self._take(origin, final=True)
            reason = "tool_calls" if reason == "stop" and self._splitter.call_count else reason
            stopped_by = self._splitter.stops.match or matched
            deltas[-1] = replace(deltas[-1], finish_reason=reason, stopped_by=stopped_by, **self._tables(row))
        elif origin:
            deltas += self._take(origin)
        return deltas

    def _take(self, origin: dict[str, Any], *, final: bool = False) -> list[Delta]:
        parts = self._splitter.take(final=final)
        parts[0] |= origin
        return [Delta(index=self._index, **part) for part in parts]

    def _read(self, token: int, *, armed: bool, ends: bool = False) -> bytes:
        """Returns the token's bytes, unless it is a hidden one."""
        parser, piece = self._splitter.parser, b""
        was_reasoning = parser.is_reasoning
        if ends:
            events = []
        elif token in self._tokenizer.control_ids:
            events = parser.feed_control(self._tokenizer.token_bytes(token))
        else:
            piece = self._tokenizer.token_bytes(token)
            if self._strip_space:
                piece, self._strip_space = piece.removeprefix(b" "), False
            events = parser.feed(piece)
        self._splitter.add(events, armed=armed)
        self.token_count += 1
        self.reasoning_count += was_reasoning or parser.is_reasoning
        return piece

    def _finish(self, engine_reason: str) -> FinishReason:
        reason = _FINISH_REASONS.get(engine_reason, "stop")
        events = self._splitter.parser.finish(cut=reason != "stop")
        self._splitter.add(events, armed=self.token_count > self._min_tokens)
        return "stop" if self.stopped else reason

    def _tables(self, row: Row) -> dict[str, list[list[float]]]:
        """Without the rows of what the engine made after a stop string."""
        tables, surplus = {}, max(0, row.completion_tokens - self.token_count)
        for name in (row.finish_details or {}).keys() & {"token_ids_logprobs", "hidden_states"}:
            rows = read_tensor((row.finish_details or {})[name]).floats()
            rows = rows.clip(_LOWEST_LOGPROB) if name == "token_ids_logprobs" else rows
            tables[name] = rows[: len(rows) - surplus].tolist()
        return tables

    def _echo_delta(self, prompt: Prompt, row: Row) -> Delta:
        pieces = [b""] * prompt.added + list(self._tokenizer.decode_pieces(prompt.ids[prompt.added :]))
        logprobs = []
        for position, logprob in enumerate(row.prompt_logprobs):
            top = (row.prompt_top_ids[position], row.prompt_top_logprobs[position]) if row.prompt_top_ids else ((), ())
            logprobs.append(self._logprob(prompt.ids[position], pieces[position], logprob, *top))
        data = b"".join(pieces)
        return Delta(index=self._index, data=data, text=self._splitter.text.feed(data), logprobs=logprobs)

    def _logprob(
        self,
        token: int,
        piece: bytes,
        logprob: float | None,
        top_ids: Sequence[int] | None,
        top_logprobs: Sequence[float] | None,
    ) -> Logprob:
        offset = self._offsets.offset_of(piece)
        self._offsets.feed(piece)

        def entry(token: int, data: bytes, logprob: float | None, top: list[Logprob]) -> Logprob:
            logprob = None if logprob is None else max(logprob, _LOWEST_LOGPROB)
            label = _label(data or self._tokenizer.token_bytes(token))
            return Logprob(token_id=token, token=label, data=data, logprob=logprob, offset=offset, top=top)

        top = [
            entry(other, piece if other == token else self._tokenizer.token_bytes(other), value, [])
            for other, value in zip(top_ids or (), top_logprobs or (), strict=True)
        ]
        return entry(token, piece, logprob, top)


def _label(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
