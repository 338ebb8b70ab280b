"""Builds a new turn's prompt from the earlier turns, and its record once the reply has ended."""

import time
from functools import partial
from itertools import takewhile
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import asdict, replace

from stoker.checks import checked, unsupported
from stoker.errors import RequestError
from stoker.generation.frames import Frame, TurnId, aggregate_choice
from stoker.generation.input.multimodal import media_runs, without_unusable_images
from stoker.generation.input.processor import Prompt
from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.types import Chat, Count, Raw, Request, with_seed
from stoker.protocol.prefixes import common_length
from stoker.protocol.request import prefix_salt
from stoker.sessions.records import ROOT, Content, Turn, tokens_of
from stoker.sessions.store import SessionStore, new_id
from stoker.tasks.turns import history
from stoker.tasks.turns.replay import Replayer, encode_after

_CUT = ("length", "aborted")  # the finish reasons of a reply that can be resumed
_STORED_IF_SET = ("date", "deferred_tools", "truncation")
_NOT_INHERITED = ("max_tokens", "logprobs", "top_logprobs")


class SessionRef(Struct, frozen=True, forbid_unknown_fields=True):
    """The point in a stored session from which a request continues."""

    id: str
    rid: str | None = None  # None is the newest turn
    offset: Count | None = None  # how many tokens of that turn's prompt and reply to keep; None or 0 keeps all
    replace: bool | None = None  # delete the turns that already follow it
    carry_over: bool | None = None  # take the earlier messages even from another tokenizer, or without their images


def check_session(value: Any) -> SessionRef:
    session: SessionRef = checked(value, SessionRef, "session")
    if session.replace and session.rid in (None, ROOT):
        raise RequestError("session.replace needs session.rid, the turn to continue from", param="session.replace")
    return session


def submit_in_session(pipeline: Pipeline, store: SessionStore, request: Request, ref: SessionRef) -> Completion:
    pipeline, request = pipeline.resolve_adapter(request)
    path = store.path(ref.id, ref.rid, history.trim)
    turn = NewTurn(pipeline, request, path, offset=ref.offset, carry_over=bool(ref.carry_over))
    turn_id = TurnId(id=ref.id, rid=new_id("turn"))

    def on_complete(frames: list[Frame]) -> None:
        store.append(ref.id, turn.record(turn_id.rid, frames), replace=bool(ref.replace), ancestors=path)

    transform = partial(replace, session=turn_id)
    return pipeline.submit(turn.request, prompts=[turn.prompt], transform=transform, on_complete=on_complete)


class NewTurn:
    """Prepares the `request` and `prompt` to submit, which hold the whole history."""

    def __init__(
        self,
        pipeline: Pipeline,
        request: Request,
        path: list[Turn],
        *,
        offset: int | None = None,
        instructions: str | None = None,
        carry_over: bool = False,
    ) -> None:
        self._inputs = pipeline.input_processor
        self._path = path
        # Only the turns since the tokenizer last changed have token ids that this model can reuse.
        self._reusable = [*takewhile(lambda turn: turn.content.tokenizer == pipeline.vocab_hash, reversed(path))][::-1]
        self._tokens = tokens_of(self._reusable)
        self._carry_over = carry_over
        self._parent = parent = path[-1].content if path else None
        _check_supported(request)
        source = request.prompt
        carries_over = carry_over and isinstance(source, Chat) and source.messages and not offset
        if parent and not self._reusable and not carries_over:
            message = f"This session was made with {parent.model}, whose tokenizer is not that of {pipeline.name}"
            raise RequestError(message, param="session", code="tokenizer_mismatch")
        if (offset or 0) > len(self._tokens):
            raise RequestError(f"session.offset is past the turn's {len(self._tokens)} tokens", param="session.offset")
        self._kept = offset or len(self._tokens)

        seeded = with_seed(self._inputs.with_defaults(request))
        content = Content(
            model=pipeline.name,
            tokenizer=pipeline.vocab_hash,
            prompt_tokens=0,
            sampling=dict(seeded.sampling),
            constraint=asdict(request.constraint) if request.constraint else None,
            offset=self._kept if self._kept < len(self._tokens) else None,
            instructions=instructions,
            cache_salt=prefix_salt(request.cache_salt, pipeline.adapter),  # It finds the KV blocks to erase.
        )
        is_cut = parent and self._kept >= parent.prompt_tokens and (content.offset or parent.finish_reason in _CUT)
        if parent and is_cut and not (source.messages if isinstance(source, Chat) else source.prompts[0]):
            prepared = self._resume(request, content, parent)
        elif isinstance(source, Chat):
            prepared = self._chat(seeded, content, source)
        else:
            prepared = self._raw(seeded, content, source.prompts[0])
        self.request, self.prompt, self._content = prepared

    def record(self, rid: str, frames: list[Frame], attachment: Any = None) -> Turn:
        deltas = [delta for frame in frames for delta in frame.choices]
        reply = whole = aggregate_choice(deltas)
        known_ids: dict[int, str] = {}
        if self._parent and self._content.resumes:
            whole = history.reparse_reply(self._inputs, self.request, self.prompt, reply)
            calls = (call for delta in deltas for call in delta.tool_calls)
            known_ids = history.call_ids(self._parent.reply) | {call.index: call.id for call in calls if call.id}
        content = replace(
            self._content,
            prompt_tokens=len(self.prompt.ids),
            media=media_runs(self.prompt.images),
            messages=list(map(history.to_stored, self._content.messages)),
            reply=history.as_message(whole, known_ids),
            finish_reason=reply.finish_reason,
            warnings=list(map(asdict, frames[-1].warnings)),
            attachment=attachment,
        )
        tokens = [*self.prompt.ids, *self.prompt.resumed, *reply.token_ids]
        limit = history.first_difference(self._parent.media if self._parent else (), content.media)
        shared = common_length(self._tokens[:limit], tokens)
        parent = self._path[-1].rid if self._path else None
        return Turn(rid=rid, parent=parent, created=time.time(), shared=shared, added=tokens[shared:], content=content)

    def _chat(self, request: Request, content: Content, chat: Chat) -> tuple[Request, Prompt, Content]:
        if self._parent and self._parent.chat is None:
            raise RequestError("That turn continued a raw prompt, so it has no messages to add to", param="session")
        if self._parent and content.offset:
            first = self._parent.prompt_tokens
            if content.offset < first:
                message = f"With messages, session.offset must be in the turn's reply: {first} to {len(self._tokens)}"
                raise RequestError(message, param="session.offset")
            restored = history.restore_request(self._inputs, self._path, content.offset)
            kept = history.reparse_reply(self._inputs, *restored)
            content = replace(content, parent_reply=history.as_message(kept, history.call_ids(self._parent.reply)))
        if not chat.messages:
            raise RequestError("messages is empty, and there is no cut reply to continue", param="messages")
        chat = without_unusable_images(chat, self._inputs.multimodal, request.cache_salt)  # The notes are stored.
        if self._inputs.truncates(chat):  # This keeps the turn truncated after a restart without --overflow.
            chat = replace(chat, truncation="auto")
        chat = replace(chat, date=chat.date or self._inherited_date())
        options = {name: value for name, value in asdict(chat).items() if value or name not in _STORED_IF_SET}
        del options["messages"]
        omits = self._carry_over and self._inputs.multimodal is None
        omits = omits and any(history.stored_urls(turn.content.messages) for turn in self._path)
        content = replace(content, chat=options, messages=chat.messages, omits_images=omits)
        request = replace(request, prompt=replace(chat, messages=history.conversation(self._path, content)))
        replayer = Replayer(self._inputs.tokenizer, self._reusable)
        (prompt,) = self._inputs.prompts(request, replayer.encode)
        return request, prompt, replace(content, rendered=replayer.rendered)

    def _inherited_date(self) -> str | None:
        """Returns the parent's date. If it has none, returns the model's default or the time of the first turn."""
        stored = self._parent.chat.get("date") if self._parent and self._parent.chat else None
        return stored or self._inputs.default_date(self._path[0].created if self._path else time.time())

    def _raw(self, request: Request, content: Content, new: str | list[int]) -> tuple[Request, Prompt, Content]:
        if kept := self._tokens[: self._kept]:
            tokenizer = self._inputs.tokenizer
            ids = new
            if isinstance(ids, str):
                self._inputs.check_length(ids, "prompt")
                ids = encode_after(tokenizer, kept[-1], tokenizer.controls.mark(ids))
            request = replace(request, prompt=Raw([kept + ids]))
        (prompt,) = self._inputs.prompts(request)
        prompt = prompt._replace(images=history.kept_images(self._inputs, self._path, self._kept))
        return request, prompt, replace(content, prompt=new)

    def _resume(self, given: Request, content: Content, parent: Content) -> tuple[Request, Prompt, Content]:
        """Rebuilds the parent's request. Given sampling fields override it, and token limits count from the cut."""
        given = self._inputs.with_defaults(given, _NOT_INHERITED)
        request, prompt = history.restore_request(self._inputs, self._path, self._kept)
        _check_unchanged(given, request)
        self._inputs.prompts(replace(given, prompt=Raw([self._tokens[: self._kept]])))  # raises if the context is full
        sampling: dict[str, Any] = {name: one for name, one in request.sampling.items() if name not in _NOT_INHERITED}
        for name, value in cast(dict[str, Any], given.sampling).items():
            sampling[name] = value + len(prompt.resumed) if name in ("max_tokens", "min_tokens") else value
        content = replace(
            parent,
            model=content.model,
            cache_salt=content.cache_salt,
            sampling=dict(sampling),
            offset=content.offset,
            resumes=True,
            prompt=None,
            messages=[],
            parent_reply=None,
        )
        if "min_tokens" not in given.sampling and sampling.keys() >= {"min_tokens", "max_tokens"}:
            sampling["min_tokens"] = min(sampling["min_tokens"], sampling["max_tokens"])
        request = replace(given, prompt=request.prompt, sampling=sampling, constraint=request.constraint)
        return request, prompt, content


def _check_supported(request: Request) -> None:
    if (request.sampling.get("n") or 1) > 1:
        raise unsupported("n", "More than one choice in a session")
    if isinstance(request.prompt, Raw):
        if len(request.prompt.prompts) > 1:
            raise unsupported("prompt", "More than one prompt in a session")
        if request.prompt.echo:
            raise unsupported("echo", "echo in a session")
        if request.prompt.embeds:
            raise unsupported("input_embeds", "input_embeds in a session")


def _check_unchanged(given: Request, stored: Request) -> None:
    """Raises if a resumed reply gets different chat options or another constraint. Omitting them is fine."""
    changed = []
    if given.constraint and given.constraint.value != (stored.constraint and stored.constraint.value):
        changed.append(given.constraint.param)
    if isinstance(given.prompt, Chat):
        defaults = Chat(messages=[])
        was = asdict(stored.prompt if isinstance(stored.prompt, Chat) else defaults)
        names = {"named_tool": "tool_choice", **dict.fromkeys(("template_variables", "date"), "chat_template_kwargs")}
        for name, value in asdict(given.prompt).items():
            if name != "truncation" and value not in (getattr(defaults, name), was[name]):
                changed.append(names.get(name, name))
    if changed:
        raise RequestError(f"{changed[0]} cannot change while a cut reply is continued", param=changed[0])
