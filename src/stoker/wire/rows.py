"""An output batch seen row by row: what one step has to say about one request."""

from typing import Any

from msgspec import Struct, structs

from stoker.wire.messages import ERROR_OTHER, OutputBatch


class Row(Struct, kw_only=True):
    """The fields are the batch's per-request columns, in their order."""

    rid: str
    token_ids: list[int] = []
    finish_reason: str = ""  # "" while running, else "stop", "length" or "abort"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    logprobs: list[float] = []
    logprob_ids: list[int] = []
    finish_details: dict[str, Any] | None = None
    verify_rounds: int = 0
    mean_accepted: float | None = None
    prompt_logprobs: list[float | None] = []
    prompt_logprob_ids: list[int] = []
    prompt_top_logprobs: list[list[float] | None] = []
    prompt_top_ids: list[list[int] | None] = []
    top_logprobs: list[list[float]] = []
    top_ids: list[list[int]] = []


class Load(Struct, frozen=True, kw_only=True):
    """The fields of a batch that describe its sender."""

    engine_index: int = 0
    num_running: int = 0
    num_waiting: int = 0
    kv_active_pages: int = 0
    kv_total_pages: int = 0


_COLUMNS = [name for name in OutputBatch.__struct_fields__ if name not in Load.__struct_fields__]


def abort_details(message: str, *, err_type: int = ERROR_OTHER, **extra: Any) -> dict[str, Any]:
    return {"type": "abort", "message": message, "err_type": err_type, **extra}


def abort_row(rid: str, message: str, **details: Any) -> Row:
    """A final row. A refusal adds `status_code=400`, and our own keys `param` (the wire field) and `code`."""
    return Row(rid=rid, finish_reason="abort", finish_details=abort_details(message, **details))


def to_batch(rows: list[Row], load: Load) -> OutputBatch:
    columns: Any = map(list, zip(*map(structs.astuple, rows), strict=True))
    return OutputBatch(**dict(zip(_COLUMNS, columns, strict=True)), **structs.asdict(load))


def to_rows(batch: OutputBatch) -> list[Row]:
    """Raises ValueError if the columns are uneven."""
    filled = {
        field: values
        for field, column in zip(Row.__struct_fields__, _COLUMNS, strict=True)
        if (values := getattr(batch, column))
    }
    return [Row(**dict(zip(filled, values, strict=True))) for values in zip(*filled.values(), strict=True)]
