"""The user's session store, joined to the caches that must forget what it erases."""

import weakref
from typing import TYPE_CHECKING

from stoker.block_files import erase_beyond
from stoker.home import data_path
from stoker.sessions.records import Erased
from stoker.sessions.store import Retention, SessionStore

if TYPE_CHECKING:
    from stoker.generation.pipeline import Pipeline

LOADED: "weakref.WeakSet[Pipeline]" = weakref.WeakSet()


def open_store() -> SessionStore:
    """This touches no file yet."""
    return SessionStore(data_path("sessions"), Retention.from_environment(), drop_cached_pages)


def drop_cached_pages(erased: list[Erased]) -> None:
    """Every deletion ends here, also in a process that has no model loaded."""
    for tokenizer, token_ids, keep, cache_salt, media in erased:
        for pipeline in list(LOADED):
            if tokenizer == pipeline.fingerprint:
                pipeline.engine.forget(token_ids, keep, cache_salt, media)
                if media and pipeline.prompter.sight:
                    pipeline.prompter.sight.forget()
        erase_beyond(token_ids, keep, cache_salt, media)
