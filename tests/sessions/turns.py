"""Writes turns to a store without a model."""

from msgspec.structs import replace

from stoker.sessions.records import Content, Idempotency, Turn, tokens_of
from stoker.sessions.retention import Retention
from stoker.sessions.store import SessionStore, new_id


def open_in(folder, owner="", key=None, request="request", erased=None, **limits):
    on_erased = ([] if erased is None else erased).extend
    return SessionStore(folder, Retention(**limits), on_erased, owner, key and Idempotency(key, request))


def turn(path, text, added, shared=None, **fields):
    content = Content(model="m", tokenizer="t", prompt_tokens=1, sampling={}, prompt=text, **fields)
    shared = len(tokens_of(path)) if shared is None else shared
    parent = path[-1].rid if path else None
    return Turn(rid=new_id("turn"), parent=parent, created=0, shared=shared, added=added, content=content)


def say(store, session, text, added=(1,), rid=None, shared=None, replace=False, **fields):
    new = turn(store.path(session, rid), text, list(added), shared, **fields)
    store.append(session, new, replace=replace)
    return new.rid


def start(store, text, added=(1,), **fields):
    """Returns a new session with one turn."""
    session = store.create().id
    say(store, session, text, added, **fields)
    return session


def respond(store, text, previous=None):
    new = replace(turn(store.path(previous) if previous else [], text, [1]), rid=new_id("resp"))
    store.append_as_fork(previous, new)
    return new.rid


def texts(turns):
    return [one.content.prompt for one in turns]


def ids(store):
    return {info.id for info in store.recent()}
