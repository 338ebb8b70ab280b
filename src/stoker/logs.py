"""Log output, as text or as one JSON object per line."""

import json
import logging
import os
import re
import traceback
from datetime import UTC, datetime
from typing import Any

from stoker.errors import RequestError, StokerError

FORMAT_VARIABLE = "STOKER_LOG_FORMAT"  # child processes inherit it

_FROM_FIRST_QUOTE = re.compile(r"""(?<!\w)b?['"].*""", re.DOTALL)
_PLAIN_VALUE = re.compile(r'[^\s"]+')


def describe_error(error: BaseException) -> str:
    """Names an exception and its causes, with those messages that cannot hold request text."""
    chain = [error]
    # `raise ... from None` only keeps a cause from the user, so it is followed too.
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return "; caused by ".join(": ".join(filter(None, (type(one).__name__, _safe_message(one)))) for one in chain)


def _safe_message(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno:
        # ssl and getaddrinfo have numbers of their own, for which strerror would be wrong.
        reason = os.strerror(error.errno) if type(error).__module__ == "builtins" else f"error {error.errno}"
        return f"{error.filename}: {reason}" if error.filename else reason
    from_sqlite = hasattr(error, "sqlite_errorname")  # The errors of Python's own sqlite3 code lack it, and quote rows.
    if from_sqlite or (isinstance(error, StokerError | MemoryError) and not isinstance(error, RequestError)):
        # A message may pass on another's, such as a logit processor's, and that may quote a value.
        return _FROM_FIRST_QUOTE.sub("...", str(error))
    return ""


class _TextFormatter(logging.Formatter):
    """Appends a record's `fields` to its message."""

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        fields = (f"{name}={_quoted(str(value))}" for name, value in getattr(record, "fields", {}).items())
        return " ".join([self.formatTime(record, "%H:%M:%S"), record.levelname, record.message, *fields])

    def formatException(self, ei: Any) -> str:  # noqa: N802
        return f"Traceback (most recent call last):\n{''.join(traceback.format_tb(ei[2]))}{describe_error(ei[1])}"


def _quoted(value: str) -> str:
    return value if _PLAIN_VALUE.fullmatch(value) else json.dumps(value, ensure_ascii=False)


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
