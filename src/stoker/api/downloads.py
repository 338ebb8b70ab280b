"""What a dialect can ask about the model files on the server's disk."""

from typing import Protocol


class Downloads(Protocol):
    allowed: bool  # True with --allow-downloads.
