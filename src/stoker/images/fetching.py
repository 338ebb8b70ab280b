"""Downloads an image from a host on the allowlist."""

import socket
import string
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import quote, urljoin, urlsplit, urlunsplit

from stoker.images.allowlist import MediaAllowlist
from stoker.images.limits import MAX_BYTES, UnusableImageError, check_bytes

MAX_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif", "User-Agent": "stoker"}


def fetch(url: str, allowlist: MediaAllowlist, deadline: float) -> bytes:
    """Checks every redirect against `allowlist` too. `deadline` is on the monotonic clock."""
    for _ in range(MAX_REDIRECTS + 1):
        with _get(url, allowlist, deadline) as response:
            location = response.getheader("Location")
            if location and response.status in _REDIRECTS:
                url = urljoin(url, location)
                continue
            if response.status != HTTPStatus.OK:
                raise UnusableImageError(f"its host answered with status {response.status}")
            check_bytes(response.length or 0)
            data = response.read(MAX_BYTES + 1)
            check_bytes(len(data))
            return data
    raise UnusableImageError(f"its host redirects more than {MAX_REDIRECTS} times")


@contextmanager
def _get(url: str, allowlist: MediaAllowlist, deadline: float) -> Iterator[HTTPResponse]:
    parts = urlsplit(url)
    host, port = allowlist.address(parts)
    target = quote(urlunsplit(("", "", parts.path or "/", parts.query, "")), safe=string.punctuation)
    kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    try:
        with closing(kind(host, port, timeout=_seconds_left(deadline))) as connection:
            connection.connect()
            with _shut_down_after(connection.sock, _seconds_left(deadline)):
                connection.request("GET", target, headers=_HEADERS)
                with connection.getresponse() as response:
                    yield response
    except (OSError, HTTPException) as error:
        _seconds_left(deadline)
        reason = getattr(error, "strerror", None) or type(error).__name__
        raise UnusableImageError(f"the image cannot be fetched: {reason}") from None
    _seconds_left(deadline)  # a body that was cut off looks as if it had ended


def _seconds_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise UnusableImageError("fetching the images takes too long")
    return seconds


@contextmanager
def _shut_down_after(connection: socket.socket, seconds: float) -> Iterator[None]:
    """Enforces a total time, since a socket's own timeout restarts with every byte."""

    def cut() -> None:
        with suppress(OSError):
            socket.socket.shutdown(connection, socket.SHUT_RDWR)  # bypasses TLS, whose state another thread uses

    timer = threading.Timer(seconds, cut)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
