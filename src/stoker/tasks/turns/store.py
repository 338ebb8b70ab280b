"""Opens the session store so that deleting a turn also clears it from the caches."""

from stoker.block_files import erase_beyond
from stoker.home import data_path
from stoker.sessions.records import Erased, Idempotency
from stoker.sessions.retention import Retention
from stoker.sessions.store import SessionStore


def open_store(owner: str = "", idempotency: Idempotency | None = None) -> SessionStore:
    """Returns the store as `owner` sees it, without any I/O. A named key's owner is its name."""
    return SessionStore(data_path("sessions"), Retention.from_environment(), drop_cached_blocks, owner, idempotency)


def check_store() -> None:
    """Upgrades the store and gives it the retention that the environment sets. Raises if either is unusable."""
    open_store().prepare()


def drop_cached_blocks(erased: list[Erased]) -> None:
    """Runs after every deletion, even in a process with no model loaded."""
    from stoker.generation.pipeline import forget_in_loaded_models  # slow to import, and only deletion needs it

    forget_in_loaded_models(erased)
    for sequence in erased:
        erase_beyond(sequence.token_ids, sequence.keep, sequence.cache_salt, sequence.media)
