"""What a dialect can ask about the model files on the server's disk."""

from collections.abc import AsyncGenerator
from typing import Protocol

from stoker.models.hub.pull_process import FileProgress, Note

PullEvent = FileProgress | Note | None  # None is a keep-alive.


class Downloads(Protocol):
    """The caller checks that the request's key is an admin's, and that downloads are allowed."""

    allowed: bool  # True with --allow-downloads.

    def pull(self, name: str) -> AsyncGenerator[PullEvent]:
        """Checks the name. The pull runs while the result is read, and the model is offered once that has ended."""

    def delete(self, name: str) -> None:
        """Deletes a model, or an unfinished download, from the Hugging Face cache."""
