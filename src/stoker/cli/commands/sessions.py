"""`stoker sessions`. It reads the store itself, so it works with or without a server."""

import json
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stoker.cli.commands import for_each
from stoker.cli.ui.terminal import sanitize, text_of
from stoker.errors import RequestError

if TYPE_CHECKING:
    from stoker.sessions.store import SessionStore

app = typer.Typer(help="List, read and delete stored sessions.", rich_markup_mode=None)

_MAX_TITLE_CHARS = 50

SessionId = Annotated[str, typer.Argument(metavar="ID")]


@app.command("list")
def list_sessions() -> None:
    """List the sessions, the most recently changed first."""
    store = _store()
    for info in store.recent():
        with suppress(RequestError):  # it has just been deleted
            print(f"{info.id}  {_local(info.updated)}  {_title(store, info.id)}".rstrip())


@app.command()
def show(session: SessionId) -> None:
    """Print a session's turns."""
    _info, turns = _store().turns(session)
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
def export(session: SessionId) -> None:
    """Print a session as JSON, with its settings and token ids."""
    from stoker.sessions import views

    print(json.dumps(views.export(*_store().turns(session))))


@app.command()
def delete(sessions: Annotated[list[str], typer.Argument(metavar="ID")]) -> None:
    """Erase sessions. Their forks are kept intact."""
    for_each(sessions, _store().delete)


def _store() -> "SessionStore":
    from stoker.tasks.turns.store import open_store

    return open_store()


def _title(store: "SessionStore", session: str) -> str:
    """Returns the start of the first user message or prompt."""
    for turn in store.path(session)[:1]:
        asked = (text_of(message) for message in turn.content.messages if message["role"] == "user")
        text = next(asked, turn.content.prompt if isinstance(turn.content.prompt, str) else "")
        return sanitize(" ".join(text.split())[:_MAX_TITLE_CHARS])
    return ""


def _local(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _print(label: str, value: Any) -> None:
    if value:
        print(sanitize(f"  {label}: {value}").replace("\n", "\n    "))
