"""Pulls and deletes models for the clients of a server."""


class DownloadService:
    """Implements `Downloads`."""

    def __init__(self, allowed: bool) -> None:
        self.allowed = allowed
