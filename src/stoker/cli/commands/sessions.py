"""`stoker sessions`. It reads the store itself, so it works with or without a server."""

import json
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stoker.cli.commands import for_each
from stoker.cli.ui.terminal import note, sanitize, text_of
from stoker.errors import RequestError

if TYPE_CHECKING:
    from stoker.sessions.store import SessionStore

app = typer.Typer(help="List, read and delete stored sessions.", rich_markup_mode=None)

_MAX_PREVIEW_CHARS = 50
_TITLE_DAMAGED = "the title of session {} is damaged; rename or delete the session"

SessionId = Annotated[str, typer.Argument(metavar="ID")]
KeyName = Annotated[str, typer.Option("--key-name", metavar="NAME", help="Use the sessions of this named key.")]


@app.command("list")
def list_sessions(key_name: KeyName = "") -> None:
    """List the sessions, the most recently changed first."""
    store = _store(key_name)
    for info, preview, _snippet, damaged in store.entries():
        name = "(damaged)" if damaged else info.title or (preview or "")[:_MAX_PREVIEW_CHARS]
        print(sanitize(f"{info.id}  {_local(info.updated)}  {' '.join(name.split())}").rstrip())
    if not key_name and (others := [owner for owner in store.owners() if owner]):
        note(f"named keys have sessions too, which --key-name lists: {', '.join(others)}")


@app.command()
def show(session: SessionId, key_name: KeyName = "") -> None:
    """Print a session's title and turns."""
    info, turns = _store(key_name).scan(session)
    if info.title_damaged:
        note(_TITLE_DAMAGED.format(session))
    if info.title:
        print(sanitize(f"title: {' '.join(info.title.split())}"), end="\n\n")
    for turn in turns:
        content = turn.content
        origin = f"{'continues' if content.resumes else 'after'} {turn.parent}" if turn.parent else "first"
        cut = f" at token {content.offset}" if content.offset else ""
        print(turn.rid, _local(turn.created), sanitize(content.model), origin + cut, content.finish_reason, sep="  ")
        _print("instructions", content.instructions)
        _print("prompt", content.prompt)
        for message in [*content.messages, content.reply]:
            _print("reasoning", message.get("reasoning_content"))
            _print(message["role"], text_of(message))
            for call in message.get("tool_calls", ()):
                _print("call", json.dumps(call["function"], ensure_ascii=False))
        print()


@app.command()
def export(session: SessionId, key_name: KeyName = "") -> None:
    """Print a session as JSON, with its settings and token ids."""
    from stoker.sessions import views

    for piece in views.export_json(*_store(key_name).scan(session), lambda value: json.dumps(value).encode()):
        print(piece.decode(), end="")
    print()


@app.command()
def delete(sessions: Annotated[list[str], typer.Argument(metavar="ID")], key_name: KeyName = "") -> None:
    """Erase sessions. Their forks are kept intact."""
    for_each(sessions, _store(key_name).delete)


@app.command()
def retention() -> None:
    """Print the store's limits on age and size."""
    print(_store().retention())


@app.command()
def check() -> None:
    """Repair the store's file if need be, and name the damaged sessions of every key."""
    from stoker.sessions.store import DamagedSessionError

    _store().repair()
    damaged = False
    for owner in _store().owners():
        store = _store(owner)
        for info in store.recent():
            problem = _TITLE_DAMAGED.format(info.id) if info.title_damaged else None
            try:
                with suppress(RequestError):  # it has just been deleted
                    store.scan(info.id)
            except DamagedSessionError as error:
                problem = str(error)
            if problem:
                note(f"{problem}, with --key-name {owner}" if owner else problem)
                damaged = True
    if damaged:
        raise typer.Exit(1)
    note("no session is damaged")


def _store(owner: str = "") -> "SessionStore":
    from stoker.tasks.turns.store import open_store

    return open_store(owner)


def _local(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _print(label: str, value: Any) -> None:
    if value:
        print(sanitize(f"  {label}: {value}").replace("\n", "\n    "))
