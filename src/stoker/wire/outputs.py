"""Converts Stoker's outputs to `OutputBatch` rows and back. A field without a column goes in the finish details."""

import logging
from array import array
from collections.abc import Iterable
from itertools import islice, zip_longest
from typing import Any

import msgspec

from stoker.protocol.output import EngineFinishReason, EngineOutput, Failure, Speculation, TokenScore, aborted
from stoker.wire.messages import Row
from stoker.wire.tensors import Tensor, read_tensor

log = logging.getLogger(__name__)

UNDECODABLE = "The engine's output could not be decoded"
_ERROR_OTHER = 522
_ERROR_NUMERICAL = 523
_TENSORS = ("vector", "token_ids_logprobs", "hidden_states")
# smg's engines say "error". Any other reason counts as "stop".
_REASONS: dict[str, EngineFinishReason] = {"length": "length", "abort": "abort", "error": "abort"}
# On the wire, a refusal names the wire's field.
_WIRE_NAMES = {
    "prompt_ids": "input_ids",
    "output_ids": "custom_params.resumed",
    "images": "multimodal_inputs",
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "top_logprobs": "top_logprobs_num",
    "kv_transfer": "bootstrap_room",
    "session": "session_params",
    **{name: f"custom_params.{name}" for name in ("reasoning", "pool", "second_segment")},
}
_REQUEST_NAMES = {wire_name: name for name, wire_name in _WIRE_NAMES.items()}


def to_row(output: EngineOutput) -> Row:
    row = Row(
        rid=output.rid,
        token_ids=output.token_ids,
        prompt_tokens=output.prompt_tokens,
        completion_tokens=output.completion_tokens,
        cached_tokens=output.cached_tokens,
        verify_rounds=output.verify_rounds,
    )
    if output.scores:
        row.logprob_ids, row.logprobs, row.top_ids, row.top_logprobs = _to_columns(output.scores)
    if output.prompt_scores:
        columns = _to_columns(output.prompt_scores)
        row.prompt_logprob_ids, row.prompt_logprobs, row.prompt_top_ids, row.prompt_top_logprobs = columns
    if output.finish_reason:
        row.finish_reason = output.finish_reason
        row.finish_details = _write_details(output)
    elif output.processed_tokens:
        row.finish_details = {"processed_tokens": output.processed_tokens}
    if output.speculation:
        row.mean_accepted = output.speculation.accepted / output.speculation.rounds
    return row


def _to_columns(scores: list[TokenScore]) -> list[list[Any]]:
    ids, logprobs, top_ids, top_logprobs = map(list, zip(*scores, strict=True))
    return [ids, logprobs, [], []] if top_ids[0] == [] else [ids, logprobs, top_ids, top_logprobs]


def _write_details(output: EngineOutput) -> dict[str, Any]:
    details: dict[str, Any] = {"type": output.finish_reason}
    if output.matched is not None:
        details["matched"] = output.matched
    if output.finish_reason == "length":
        details |= {"length": 0, "expired": True} if output.expired else {"length": output.completion_tokens}
    if output.failure:
        message, kind, param, code = output.failure
        if param in _WIRE_NAMES:
            if message.startswith(param):
                message = message.replace(param, _WIRE_NAMES[param], 1)
            param = _WIRE_NAMES[param]
        details |= {"message": message, "err_type": _ERROR_NUMERICAL if kind == "numerical" else _ERROR_OTHER}
        if kind == "refusal":
            details |= {"status_code": 400, "param": param, "code": code}
    details |= {name: Tensor.of(values) for name in _TENSORS if (values := getattr(output, name)) is not None}
    if output.speculation:
        details["speculation"] = msgspec.to_builtins(output.speculation)
    if output.prefill_seconds is not None:
        details["prefill_seconds"] = output.prefill_seconds
    return details


def from_row(row: Row) -> EngineOutput:
    """A malformed row aborts its own request, and no other."""
    try:
        return _read_row(row)
    except (ValueError, TypeError, OverflowError) as error:
        log.warning("Dropped an engine's output that does not decode: %s", error)
        return aborted(row.rid, UNDECODABLE)


def _read_row(row: Row) -> EngineOutput:
    array("I", row.token_ids)  # This raises for an id that no block key can hold.
    output = EngineOutput(
        rid=row.rid,
        token_ids=row.token_ids,
        prompt_tokens=row.prompt_tokens,
        completion_tokens=row.completion_tokens,
        cached_tokens=row.cached_tokens,
        verify_rounds=row.verify_rounds,
    )
    if row.logprobs:
        if len(row.logprobs) < len(row.token_ids):
            raise ValueError("a token has no logprob")
        output.scores = _from_columns(row.token_ids, row.logprobs, row.top_ids, row.top_logprobs)
    if row.prompt_logprobs:
        columns = row.prompt_logprob_ids, row.prompt_logprobs, row.prompt_top_ids, row.prompt_top_logprobs
        output.prompt_scores = _from_columns(*columns)
    if row.finish_reason:
        output.finish_reason = _REASONS.get(row.finish_reason, "stop")
        output.stop_unexplained = row.finish_reason == "stop" and not row.finish_details
        _read_details(output, row.finish_details or {})
    elif row.finish_details:
        output.processed_tokens = msgspec.convert(row.finish_details.get("processed_tokens", 0), int)
    return output


def _from_columns(ids: list[int], logprobs: list[Any], top_ids: list[Any], top_logprobs: list[Any]) -> list[TokenScore]:
    """A foreign engine may leave any column but the logprobs empty."""
    scores: Iterable[Any] = zip_longest(ids, logprobs, top_ids, top_logprobs, fillvalue=[])
    return list(map(_check_score, map(TokenScore._make, islice(scores, len(logprobs)))))


def _check_score(score: TokenScore) -> TokenScore:
    if len(array("I", score.top_ids or ())) != len(score.top_logprobs or ()):
        raise ValueError("the top logprobs and their ids differ in number")
    return score


def _read_details(output: EngineOutput, details: dict[str, Any]) -> None:
    output.matched = matched if isinstance(matched := details.get("matched"), int | str) else None
    output.expired = bool(details.get("expired"))
    output.speculation = msgspec.convert(details.get("speculation"), Speculation | None)
    output.prefill_seconds = msgspec.convert(details.get("prefill_seconds"), float | None)
    for name in details.keys() & _TENSORS:
        setattr(output, name, read_tensor(details[name]).floats())
    if output.finish_reason == "abort":
        texts = [details.get(name) for name in ("message", "param", "code")]
        message, param, code = (text if isinstance(text, str) else None for text in texts)
        message = message or "The engine dropped the request"
        if details.get("status_code") == 400:
            output.failure = Failure(message, "refusal", _REQUEST_NAMES.get(param or "", param), code)
        else:
            output.failure = Failure(message, "numerical" if details.get("err_type") == _ERROR_NUMERICAL else "other")
