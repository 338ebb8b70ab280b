"""The date that a chat template prints. It is passed around and stored as ISO 8601 text."""

from datetime import datetime
from typing import Any

from stoker.errors import RequestError

FIXED_DATE = "fixed_date"  # its key in `chat_template_kwargs`


def split_date(variables: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    """Returns the fixed date, if there is one, and the other variables."""
    others = dict(variables)
    if (given := others.pop(FIXED_DATE, None)) is None:
        return None, others
    try:
        return datetime.fromisoformat(given).isoformat(), others
    except (TypeError, ValueError):
        message = f'{FIXED_DATE} in chat_template_kwargs must be a date such as "2026-01-31" or "2026-01-31T09:30"'
        raise RequestError(message, param="chat_template_kwargs") from None


def local_date(unix_seconds: float) -> str:
    return datetime.fromtimestamp(unix_seconds).isoformat(timespec="seconds")
