"""Turns one choice's token ids into deltas: detokenizing, parsing and stop strings."""

import secrets
import string
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from stoker.generation.frames import Delta, FinishReason, Logprob, ToolCallDelta
from stoker.generation.input.processor import Prompt
from stoker.generation.request.types import Chat, Raw, Request
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.protocol.output import EngineFinishReason, EngineOutput, TokenScore
from stoker.protocol.stops import StopScanner
from stoker.request_warnings import RequestWarning, add_warning
from stoker.text.calls import ParserEvent
from stoker.text.history import PLAIN_ID
from stoker.text.parser import ParserConfig, ReplyParser
from stoker.text.utf8 import Utf8Stream

_DELTA_ORDER = {"reasoning": 0, "text": 1, "call": 2, "arguments": 2}  # A delta's parts come in this order.
_MIN_LOGPROB = -9999.0  # JSON has no infinity.


class _DeltaBuilder:
    """Groups the parser's events into the fields of deltas: reasoning, content up to a stop string, and tool calls."""

    def __init__(self, config: ParserConfig, stops: StopScanner) -> None:
        self.parser = ReplyParser(config)
        self.stops = stops
        self.text = Utf8Stream()
        self.call_count = 0
        self.warnings: list[RequestWarning] = []
        self._call_name = ""
        self._reasoning = Utf8Stream()
        self._arguments = Utf8Stream()
        self._earlier_ids = config.used_ids
        self._used_ids: set[str] = set()
        self._runs: list[tuple[int, list[ParserEvent]]] = []  # consecutive events with one place in `_DELTA_ORDER`

    def add(self, events: list[ParserEvent], *, armed: bool) -> None:
        """Stop strings apply to content only, and only when `armed`, which means that `min_tokens` is reached."""
        for event in events:
            if self.stops.match is not None:
                break
            if event.kind == "text":
                self._append(ParserEvent("text", self.stops.feed(event.data, armed=armed)))
            elif event.kind in _DELTA_ORDER:
                self._append(ParserEvent("text", self.stops.flush()))
                self._append(event)
                self._call_name = event.data.decode(errors="replace") if event.kind == "call" else self._call_name
            else:
                add_warning(self.warnings, self._warning(event))

    def _append(self, event: ParserEvent) -> None:
        if not event.data:
            return
        order = _DELTA_ORDER[event.kind]
        if self._runs and self._runs[-1][0] == order:
            self._runs[-1][1].append(event)
        else:
            self._runs.append((order, [event]))

    def _warning(self, event: ParserEvent) -> RequestWarning:
        call, detail = f"The model's call of {self._call_name!r}", event.data.decode()
        if event.kind == "repaired":
            return RequestWarning("repaired_tool_call", None, f"{call} was repaired because of {detail}")
        if event.kind == "invalid":
            message = f"{call} is malformed, and its arguments are not a JSON object"
            return RequestWarning("invalid_tool_call", None, message)
        if event.kind == "open_tag":
            message = f"{call} may lack a closing tag: a value holds another argument's tag, which was kept as text"
            return RequestWarning("ambiguous_tool_call", None, message)
        return RequestWarning("repaired_text", None, f"A stray {detail} was left out of the content")

    def take(self, *, final: bool = False) -> list[dict[str, Any]]:
        """Returns what has been added, as the fields of one or more deltas."""
        if final:
            self._append(ParserEvent("text", self.stops.flush()))
        runs, self._runs = self._runs, []
        parts: list[dict[str, Any]] = [{}]
        reached = 0
        for order, run in runs:
            if order < reached:
                parts.append({})
            reached = order
            if order == _DELTA_ORDER["call"]:
                parts[-1]["tool_calls"] = self._calls(run)
                continue
            data = b"".join([event.data for event in run])
            if order == _DELTA_ORDER["text"]:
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
        # If the client sends the model's own id back, the next prompt matches the cached tokens.
        call_id = call.id.decode(errors="replace")
        while call_id in self._earlier_ids or call_id in self._used_ids or not PLAIN_ID.fullmatch(call_id):
            call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self._used_ids.add(call_id)
        self._arguments = Utf8Stream()
        self.call_count += 1
        return ToolCallDelta(index=self.call_count - 1, id=call_id, name=call.data.decode(errors="replace"))


class OutputProcessor:
    """Gives each token its own deltas, so nothing downstream depends on how the engine groups tokens into outputs."""

    def __init__(
        self, index: int, request: Request, prompt: Prompt, tokenizer: Tokenizer, stops: StopScanner | None = None
    ) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._echo = prompt if isinstance(request.prompt, Raw) and request.prompt.echo else None
        # A chat reply starts a new text, whereas a raw completion or a continued message extends the prompt.
        starts_text = isinstance(request.prompt, Chat) and not prompt.parser_config.continued
        self._strip_space = starts_text and tokenizer.adds_space
        self._min_tokens = request.sampling.get("min_tokens") or 0
        self._thinking_budget = request.sampling.get("thinking_budget")
        self._builder = _DeltaBuilder(_parser_config(request, prompt), stops or _stop_scanner(request))
        self._offsets = Utf8Stream()  # This gets each token at once, even if its text is held back.
        self.token_count = self.reasoning_count = 0
        self.warnings = self._builder.warnings
        for token in prompt.resumed:
            self._offsets.feed(self._read(token, armed=False))
        self._builder.take()

    @property
    def stopped(self) -> bool:
        """True once a stop string has matched. Later tokens are dropped."""
        return self._builder.stops.match is not None

    def feed(self, output: EngineOutput) -> list[Delta]:
        deltas = []
        if self._echo and (output.token_ids or output.finish_reason or output.prompt_scores):
            deltas.append(self._echo_delta(self._echo, output))
            self._echo = None

        token_fields: dict[str, Any] = {}  # These describe the token whose deltas are still to be taken.
        for position, token in enumerate(output.token_ids):
            if self.stopped:
                break
            if token_fields:
                deltas += self._take(token_fields)
            ends = token == output.matched and position == len(output.token_ids) - 1
            piece = self._read(token, armed=self.token_count >= self._min_tokens, ends=ends)
            token_fields = {"token_ids": [token]}
            if output.scores:
                token_fields["logprobs"] = [self._logprob(token, piece, output.scores[position])]

        if output.finish_reason:
            reason = self._finish(output.finish_reason)
            deltas += self._take(token_fields, final=True)
            reason = "tool_calls" if reason == "stop" and self._builder.call_count else reason
            stopped_by = self._builder.stops.match or output.matched
            deltas[-1] = replace(deltas[-1], finish_reason=reason, stopped_by=stopped_by, **self._extra_outputs(output))
        elif token_fields:
            deltas += self._take(token_fields)
        return deltas

    def _take(self, token_fields: dict[str, Any], *, final: bool = False) -> list[Delta]:
        parts = self._builder.take(final=final)
        parts[0] |= token_fields
        return [Delta(index=self._index, **part) for part in parts]

    def _read(self, token: int, *, armed: bool, ends: bool = False) -> bytes:
        """Feeds a token to the parser. Returns its bytes, which are empty for a control or stop token."""
        parser = self._builder.parser
        piece = b""
        was_reasoning = parser.is_reasoning
        if ends:
            events = []
        elif token in self._tokenizer.control_ids:
            events = parser.feed_control(self._tokenizer.token_bytes(token))
        else:
            piece = self._tokenizer.token_bytes(token)
            if self._strip_space:
                piece = piece.removeprefix(b" ")
                self._strip_space = False
            events = parser.feed(piece)
        self._builder.add(events, armed=armed)
        self.token_count += 1
        self.reasoning_count += was_reasoning or parser.is_reasoning
        parser.budget_spent = self._thinking_budget is not None and self.reasoning_count > self._thinking_budget
        return piece

    def _finish(self, engine_reason: EngineFinishReason) -> FinishReason:
        reason: FinishReason = "aborted" if engine_reason == "abort" else engine_reason
        events = self._builder.parser.finish(cut=reason != "stop")
        self._builder.add(events, armed=self.token_count > self._min_tokens)
        return "stop" if self.stopped else reason

    def _extra_outputs(self, output: EngineOutput) -> dict[str, list[list[float]]]:
        """Leaves out the rows of any tokens that the engine generated after a stop string."""
        surplus = max(0, output.completion_tokens - self.token_count)
        logprobs = None if output.token_ids_logprobs is None else output.token_ids_logprobs.clip(_MIN_LOGPROB)
        tables = {"token_ids_logprobs": logprobs, "hidden_states": output.hidden_states}
        return {name: rows[: len(rows) - surplus].tolist() for name, rows in tables.items() if rows is not None}

    def _echo_delta(self, prompt: Prompt, output: EngineOutput) -> Delta:
        pieces = [b""] * prompt.added + list(self._tokenizer.decode_pieces(prompt.ids[prompt.added :]))
        start = len(pieces) - len(output.prompt_scores)
        self._offsets.feed(b"".join(pieces[:start]))
        logprobs = list(map(self._logprob, prompt.ids[start:], pieces[start:], output.prompt_scores))
        data = b"".join(pieces)
        return Delta(index=self._index, data=data, text=self._builder.text.feed(data), logprobs=logprobs)

    def _logprob(self, token: int, piece: bytes, score: TokenScore) -> Logprob:
        offset = self._offsets.offset_of(piece)
        self._offsets.feed(piece)
        token_bytes = self._tokenizer.token_bytes
        top = []
        no_top: list[Logprob] = []  # A list for each alternative would keep the garbage collector busy.
        for other, value in zip(score.top_ids or (), score.top_logprobs or (), strict=True):
            data = piece if other == token else token_bytes(other)
            label = _label(data or token_bytes(other))
            value = _MIN_LOGPROB if value < _MIN_LOGPROB else value
            top.append(Logprob(token_id=other, token=label, data=data, logprob=value, offset=offset, top=no_top))
        logprob = None if score.logprob is None else max(score.logprob, _MIN_LOGPROB)
        label = _label(piece or token_bytes(token))
        return Logprob(token_id=token, token=label, data=piece, logprob=logprob, offset=offset, top=top)


def output_processors(request: Request, prompts: Iterable[Prompt], tokenizer: Tokenizer) -> list[OutputProcessor]:
    """Returns one for each choice of each prompt. They share the tables of their stop strings."""
    stops = _stop_scanner(request)
    choices = (prompt for prompt in prompts for _ in range(request.sampling.get("n") or 1))
    return [
        OutputProcessor(index, request, prompt, tokenizer, stops.for_another_stream())
        for index, prompt in enumerate(choices)
    ]


def _parser_config(request: Request, prompt: Prompt) -> ParserConfig:
    """Turns off the repairs that could produce calls which the reply's grammar forbids."""
    if not isinstance(chat := request.prompt, Chat):
        return prompt.parser_config
    required = chat.tool_choice == "required"
    return replace(prompt.parser_config, repairs_markers=not required, single_call=not chat.parallel_tool_calls)


def _stop_scanner(request: Request) -> StopScanner:
    stop = request.sampling.get("stop") or ()
    return StopScanner([stop] if isinstance(stop, str) else stop)


def _label(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
