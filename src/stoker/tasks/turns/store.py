"""The user's session store, joined to the caches that must forget what it erases."""

from stoker.block_files import erase_beyond
from stoker.home import data_path
from stoker.sessions.records import Erased
from stoker.sessions.store import Retention, SessionStore


def open_store() -> SessionStore:
    """This touches no file yet."""
    return SessionStore(data_path("sessions"), Retention.from_environment(), drop_cached_blocks)


def drop_cached_blocks(erased: list[Erased]) -> None:
    """Every deletion ends here, also in a process that has no model loaded."""
    from stoker.generation.pipeline import LOADED  # It is slow to import, and listing sessions does not need it.

    for sequence in erased:
        for pipeline in list(LOADED):
            pipeline.forget(sequence)
        erase_beyond(sequence.token_ids, sequence.keep, sequence.cache_salt, sequence.media)
