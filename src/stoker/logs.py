"""Log output, as text or as one JSON object per line."""

import json
import logging
import os
import traceback
from datetime import UTC, datetime
from typing import Any

FORMAT_VARIABLE = "STOKER_LOG_FORMAT"  # child processes inherit it


class _TextFormatter(logging.Formatter):
    """Appends a record's `fields` to its message."""

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        fields = (f"{name}={value}" for name, value in getattr(record, "fields", {}).items())
        return " ".join([self.formatTime(record, "%H:%M:%S"), record.levelname, record.message, *fields])

    def formatException(self, ei: Any) -> str:  # noqa: N802
        """Omits the exception's message, which may quote a request."""
        return f"Traceback (most recent call last):\n{''.join(traceback.format_tb(ei[2]))}{ei[0].__name__}"


class _JsonFormatter(_TextFormatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname, "message": record.getMessage()} | getattr(record, "fields", {})
        return json.dumps(line | ({"traceback": self.formatException(record.exc_info)} if record.exc_info else {}))


def start_logging(level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if os.environ.get(FORMAT_VARIABLE) == "json" else _TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("stoker").setLevel(level)
