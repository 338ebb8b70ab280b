"""Downloads an image from a host on the allowlist."""

import socket
import string
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import quote, urljoin, urlsplit, urlunsplit

from stoker.errors import EngineError
from stoker.images import limits
from stoker.images.allowlist import MediaAllowlist
from stoker.images.limits import UnusableImageError, check_bytes

MAX_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif", "User-Agent": "stoker"}
_READ_BYTES = 1 << 16
_TOO_SLOW = "fetching the images takes too long"


class _Quota:
    """An amount that all downloads share. One that finds too little is refused, so none waits for a stalled one."""

    def __init__(self, limit: int, what: str) -> None:
        self._left = limit
        self._what = what
        self._lock = threading.Lock()

    def take(self, amount: int) -> None:
        with self._lock:
            if amount > self._left:
                raise EngineError(f"The server is downloading its limit of {self._what}", code="overloaded")
            self._left -= amount

    def give_back(self, amount: int) -> None:
        with self._lock:
            self._left += amount


_fetches = _Quota(limits.MAX_FETCHES, f"{limits.MAX_FETCHES} images at once")
_bytes = _Quota(limits.MAX_FETCHING_BYTES, f"{limits.MAX_FETCHING_BYTES >> 20} MiB of images at once")
# Resolving a name cannot be interrupted, so the request waits for another thread, and only until its deadline.
_threads = ThreadPoolExecutor(limits.MAX_FETCHES, "stoker-fetch")


def fetch(url: str, allowlist: MediaAllowlist, deadline: float) -> bytes:
    """Checks every redirect against `allowlist` too. `deadline` is on the monotonic clock."""
    _fetches.take(1)
    download = _threads.submit(_download, url, allowlist, deadline)
    download.add_done_callback(lambda _: _fetches.give_back(1))
    try:
        return download.result(deadline - time.monotonic())
    except TimeoutError:
        raise UnusableImageError(_TOO_SLOW) from None


def _download(url: str, allowlist: MediaAllowlist, deadline: float) -> bytes:
    for _ in range(MAX_REDIRECTS + 1):
        with _get(url, allowlist, deadline) as response:
            location = response.getheader("Location")
            if location and response.status in _REDIRECTS:
                url = urljoin(url, location)
                continue
            if response.status != HTTPStatus.OK:
                raise UnusableImageError(f"its host answered with status {response.status}")
            check_bytes(response.length or 0)
            return _read_body(response)
    raise UnusableImageError(f"its host redirects more than {MAX_REDIRECTS} times")


def _read_body(response: HTTPResponse) -> bytes:
    data = bytearray()
    try:
        while part := response.read(_READ_BYTES):
            check_bytes(len(data) + len(part))
            _bytes.take(len(part))
            data += part
        return bytes(data)
    finally:
        _bytes.give_back(len(data))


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
        raise UnusableImageError(_TOO_SLOW)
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
