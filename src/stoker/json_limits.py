"""Counts the values in JSON text before it is parsed. A parser holds the GIL, and a value takes up to 200 bytes."""

from typing import NoReturn

from stoker.errors import RequestError

MAX_VALUES = 1_500_000
MAX_STRINGS = 300_000  # A logit_bias may have a key for every token.
MAX_CONTAINERS = 1 << 17
MAX_DIGITS = 512  # Parsing an integer takes quadratic time.
_DIGITS = b"0123456789"
_AS_ZEROS = bytes.maketrans(_DIGITS, b"0" * len(_DIGITS))
_CHUNK = 1 << 18
# Each limit, with the characters that count towards it and how many of them make one.
_LIMITS = (
    (MAX_CONTAINERS, "arrays and objects", b"[{", 1),
    (MAX_STRINGS, "strings and keys", b'"', 2),
    (MAX_VALUES, "values", b",", 1),
)


class JsonBudget:
    """The JSON values that one request may still have, in one text or in several."""

    def __init__(self) -> None:
        self._left = [limit * characters for limit, _, _, characters in _LIMITS]

    def spend(self, text: str | bytes | bytearray, name: str | None = None) -> None:
        """Raises RequestError past a limit. Without `name`, the error names the top-level key that has the most."""
        data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
        inside = escaped = False
        for start in range(0, len(data), _CHUNK):
            chunk = _without_escapes(b"\\" * escaped + data[start : start + _CHUNK])
            escaped = chunk.endswith(b"\\")
            parts = chunk.split(b'"')
            outside = b"".join(parts[inside::2]) + b'"' * (len(parts) - 1)
            inside ^= len(parts) % 2 == 0
            for index, (limit, what, marks, _) in enumerate(_LIMITS):
                self._left[index] -= sum(map(outside.count, marks))
                if self._left[index] < 0:
                    _refuse(name or _largest_field(data[: start + _CHUNK], marks), f"{limit:,} JSON {what}")
            if b"0" * (MAX_DIGITS + 1) in outside.translate(_AS_ZEROS):
                _refuse(name or _largest_field(data[: start + _CHUNK], _DIGITS), f"{MAX_DIGITS} digits in a number")


def _refuse(name: str | None, limit: str) -> NoReturn:
    message = f"{name or 'The body'} takes the request over its limit of {limit}"
    raise RequestError(message, param=name, code="request_too_large")


def _without_escapes(data: bytes) -> bytes:
    return data.replace(b"\\\\", b"__").replace(b'\\"', b"__")


def _largest_field(data: bytes | bytearray, marks: bytes) -> str | None:
    """Returns the top-level key whose value has the most `marks`. The text may be cut short."""
    import numpy as np

    depth = quotes = total = 0
    escaped = False
    colons, counts = [], []  # each top-level colon's position, and the marks before it
    for start in range(0, len(data), _CHUNK):
        chunk = _without_escapes(b"\\" * escaped + data[start : start + _CHUNK])[escaped:]
        escaped = chunk.endswith(b"\\")
        codes = np.frombuffer(chunk, np.uint8)
        quoted = quotes + np.cumsum(codes == ord('"'))
        codes = np.where(quoted % 2, 0, codes)
        depths = depth + np.cumsum(np.isin(codes, list(b"[{")).astype(int) - np.isin(codes, list(b"]}")))
        totals = total + np.cumsum(np.isin(codes, list(marks)))
        found = np.flatnonzero((codes == ord(":")) & (depths == 1))
        colons += (start + found).tolist()
        counts += totals[found].tolist()
        depth, quotes, total = depths[-1], quoted[-1], totals[-1]
        if len(colons) > _CHUNK:
            return None
    if not colons:
        return None
    colon = colons[np.diff([*counts, total]).argmax()]
    key = data[max(0, colon - 256) : colon].rpartition(b'"')[0].rpartition(b'"')[2]
    return key[:64].decode(errors="replace")
