"""Saying no to a request, by the name of its field."""

import logging
from collections.abc import Iterable

from stoker.errors import RequestError
from stoker.wire.rows import Row, abort_row

log = logging.getLogger(__name__)


def require(condition: bool, field: str, rule: str) -> None:
    if not condition:
        raise RequestError(f"{field} {rule}", param=field)


def require_absent(message: object, fields: Iterable[str], prefix: str = "", where: str = "") -> None:
    for field in fields:
        if (value := getattr(message, field)) is not False and value not in (None, []):
            name = prefix + field
            raise RequestError(f"{name} is not supported{where}", param=name, code="unsupported_parameter")


def refusal_row(rid: str, error: RequestError) -> Row:
    # Some gateways lose the message. A grammar's would quote the request, and logs hold no text.
    log.info("Refused a request: %s", "its grammar is invalid" if error.code == "invalid_grammar" else error)
    return abort_row(rid, str(error), status_code=400, param=error.param, code=error.code)
