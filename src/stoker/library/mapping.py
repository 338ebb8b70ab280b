"""What `Model.map` adds to `in_order`: checks of its arguments, `ItemError` and a progress line."""

import logging
from collections.abc import Callable, Generator, Iterable, Mapping, Sized
from contextlib import closing
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from stoker.errors import RequestError, StokerError
from stoker.generation.frames import Reply
from stoker.generation.output.completion import Completion
from stoker.progress import ItemProgress
from stoker.tasks.window import Job, in_order

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class ItemError(StokerError):
    """What `map` yields in the place of an item that failed. Using it as a result raises it."""

    def __init__(self, index: int, item: Any, error: StokerError) -> None:
        super().__init__(index, item, error)
        self.index = index
        self.item = item
        self.error = self.__cause__ = error

    def __str__(self) -> str:
        return f"Item {self.index} failed: {self.error}"

    def __repr__(self) -> str:
        return f"ItemError(index={self.index}, error={self.error!r})"

    if not TYPE_CHECKING:  # A type checker must insist on the `isinstance`.

        def __getattr__(self, name: str) -> NoReturn:
            if not name.startswith("_") and (hasattr(Reply, name) or hasattr(dict, name)):
                raise self
            raise AttributeError(f"'ItemError' object has no attribute {name!r}")

        def __getitem__(self, key: object) -> NoReturn:
            raise self


def check_chats(chats: Any) -> None:
    if isinstance(chats, str | bytes | Mapping) or not (isinstance(chats, Iterable) or hasattr(chats, "__getitem__")):
        message = f"Invalid chats: expected an iterable of texts or of lists of messages, got {type(chats).__name__}"
        raise RequestError(message, param="chats")
    if hasattr(chats, "columns"):  # Iterating over a pandas DataFrame gives the names of its columns.
        raise RequestError("Invalid chats: it is a table, so pass one of its columns", param="chats")


def check_chat_keywords(submit: Callable[[Any], Completion], keywords: Mapping[str, Any]) -> None:
    """Starts and cancels a trivial chat, since only the engine can refuse some values, such as an invalid regex."""
    messages = [{"role": "user", "content": "Hi"}]
    messages += [{"role": "assistant", "content": "Hi"}] if keywords.get("continue_final_message") else []
    try:
        with submit(messages) as completion:
            next(completion.frames())
        completion.result()  # Until it has ended, it takes a place in the queue that the first item may need.
    except RequestError as error:
        # A template may refuse these messages and still take the caller's.
        if error.param != "messages":
            raise


def reply_job(completion: Completion, *, parse: bool) -> Job[Reply]:
    """With `parse`, a reply that does not fit its schema is its item's error."""

    def finish() -> Reply:
        reply = completion.result()
        for choice in reply.choices if parse else ():
            if not choice.tool_calls:
                _ = choice.parsed
        return reply

    return Job(completion, finish)


def map_items(
    items: Iterable[Any], submit: Callable[[Any], Job[Result]], width: int
) -> Generator[Result | ItemError, None, None]:
    progress = ItemProgress(len(items) if isinstance(items, Sized) else None)
    failures, first = 0, ""
    try:
        with closing(in_order(items, submit, width, progress.draw)) as results:
            for index, (item, result) in enumerate(results):
                progress.clear()  # The caller may print.
                if isinstance(result, StokerError):
                    failures += 1
                    # The log gets only the error's class, since its message may quote the prompt.
                    first = first or f"item {index}, with {type(result).__name__}"
                    yield ItemError(index, item, result)
                else:
                    yield result
    finally:
        progress.clear()
        if failures:
            log.warning("map yielded an ItemError for %d item(s); the first was %s", failures, first)
