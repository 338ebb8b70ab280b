"""Files and batches as they are stored. Most of their fields are those of OpenAI's objects."""

import secrets
import time
from typing import Any, Literal

from msgspec import Struct, field

Status = Literal["in_progress", "cancelling", "completed", "cancelled", "failed"]


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list can go on after an id that has since been deleted."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(6)}"


def now() -> int:
    return int(time.time())


class File(Struct, kw_only=True, tag_field="object", tag="file"):
    id: str = field(default_factory=lambda: new_id("file-"))
    filename: str
    purpose: Literal["batch", "batch_output"]
    bytes: int = 0
    created_at: int = field(default_factory=now)
    expires_at: int | None = None
    status: Literal["processed"] = "processed"


class RequestCounts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class BatchError(Struct):
    code: str
    message: str
    line: int | None = None
    param: str | None = None


class BatchErrors(Struct, tag_field="object", tag="list"):
    data: list[BatchError]


class Batch(Struct, kw_only=True, tag_field="object", tag="batch"):
    id: str = field(default_factory=lambda: new_id("batch_"))
    endpoint: str
    input_file_id: str
    completion_window: str = "24h"
    status: Status = "in_progress"
    model: str | None = None  # None if the requests use several
    metadata: dict[str, str] | None = None
    request_counts: RequestCounts = field(default_factory=RequestCounts)
    usage: dict[str, Any] | None = None
    errors: BatchErrors | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    output_expires_after: int | None = None  # in seconds
    created_at: int = field(default_factory=now)
    in_progress_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    # The model that each name in the requests meant when the batch was made. Only a server that agrees may run it.
    served_by: dict[str, str] = {}
    mixed_models: list[str] = []  # Their replies have more than one fingerprint.

    @property
    def active(self) -> bool:
        return self.status in ("in_progress", "cancelling")

    def end(self, errors: list[BatchError] | None = None) -> None:
        if errors:
            self.status, self.failed_at, self.errors = "failed", now(), BatchErrors(errors)
        elif self.status == "cancelling":
            self.status, self.cancelled_at = "cancelled", now()
        else:
            self.status, self.completed_at = "completed", now()
