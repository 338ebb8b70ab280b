"""Stop strings for frontends that do not match their own."""

from stoker.protocol.stops import StopScanner


class StopStrings:
    def __init__(self, stops: list[str], token_bytes: list[bytes]) -> None:
        self._scanner = StopScanner(stops)
        self._token_bytes = token_bytes

    def match(self, token: int, *, armed: bool) -> str | None:
        """Returns the stop string that this token completes. `armed` is False until `min_tokens` is reached."""
        self._scanner.feed(self._token_bytes[token], armed=armed)
        return self._scanner.match
