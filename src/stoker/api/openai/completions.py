"""POST /v1/completions"""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, structs

from stoker.api.body import BodyDecoder, CheckedLater, required
from stoker.api.dialect import GenerationRoute
from stoker.api.models import Models
from stoker.api.openai.handler import IGNORED, UNSUPPORTED, OpenAIBody, OpenAIHandler, finish_reason
from stoker.errors import RequestError
from stoker.generation.frames import Choice, Delta, Frame, Logprob
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import ExtraOutputs, Raw, check_raw
from stoker.protocol.request import MAX_TOP_LOGPROBS
from stoker.request_warnings import warn_ignored
from stoker.tasks.infill import Infill
from stoker.text.fim import Mode

_DEFAULT_MAX_TOKENS = 16  # OpenAI has this default only on this route.


class CompletionBody(OpenAIBody, total=False):
    prompt: CheckedLater[str | list[int | str | list[int]]]
    input_embeds: CheckedLater[list[list[float]]]
    echo: CheckedLater[bool]
    logprob_start_len: Annotated[int, Meta(ge=-1)]
    suffix: str
    fim_mode: Mode
    logprobs: bool | Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]  # type: ignore[misc]


class CompletionHandler(OpenAIHandler):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"
    empty_choice: ClassVar = {"index": 0, "text": "", "logprobs": None, "finish_reason": None}
    _infill: Infill | None = None

    def _read(self, body: OpenAIBody) -> None:
        super()._read(body)
        if "max_tokens" not in body:
            self.request = structs.replace(self.request, route_defaults={"max_tokens": _DEFAULT_MAX_TOKENS})

    def submit(self, models: Models) -> Completion:
        if self._infill is None:
            return super().submit(models)
        infill = structs.replace(
            self._infill, constraint=self.request.constraint, route_defaults=self.request.route_defaults
        )
        return models.infill(self.model, infill, self.request.sampling, self.scheduling)

    def _read_prompt(self, body: CompletionBody, in_session: bool) -> Raw:
        if not isinstance(body.get("logprobs", False), bool):
            body["top_logprobs"] = body["logprobs"]
            body["logprobs"] = True
        if in_session and body.get("prompt", []) == []:
            body["prompt"] = ""
        prompt = body.get("prompt") if "input_embeds" in body else required(body, "prompt")
        raw = check_raw(prompt, body.get("echo"), body.get("input_embeds"))
        if raw.echo and (body.get("logprobs") or body.get("token_ids_logprob")):
            raw = structs.replace(raw, logprob_start=body.get("logprob_start_len", 0))
        elif "logprob_start_len" in body:
            warn_ignored("logprob_start_len", "it needs echo and logprobs")
        if body.get("suffix") or "fim_mode" in body:
            conflicts = ["echo"] if raw.echo else []
            conflicts += [name for name in ("session", *ExtraOutputs.__annotations__) if name in body]
            if conflicts:
                raise RequestError(f"{conflicts[0]} cannot be combined with suffix", param=conflicts[0])
            if len(raw.prompts) != 1 or not isinstance(raw.prompts[0], str):
                raise RequestError("With suffix, prompt must be one text", param="prompt")
            self._infill = Infill(raw.prompts[0], body.get("suffix", ""), body.get("fim_mode"))
        return raw

    def _choice(self, choice: Choice | Delta) -> dict[str, Any]:
        return {
            "text": choice.text,
            "logprobs": _logprobs(choice.logprobs) if self._wants_logprobs else None,
            "finish_reason": finish_reason(choice.finish_reason),
        }

    def _chunk_choices(self, frame: Frame) -> list[dict[str, Any]]:
        """A token whose text is held back makes no chunk."""
        deltas = (delta for delta in frame.choices if delta.text or delta.logprobs or delta.finish_reason)
        return [{"index": delta.index, **self._choice(delta)} for delta in deltas]


def _logprobs(entries: list[Logprob]) -> dict[str, Any]:
    return {
        "tokens": [entry.token for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [None if entry.logprob is None else _top(entry) for entry in entries],
        "text_offset": [entry.offset for entry in entries],
    }


def _top(entry: Logprob) -> dict[str, float | None]:
    """The chosen token is always listed. If two tokens have the same text, the likelier one is kept."""
    top: dict[str, float | None] = {}
    for candidate in (*entry.top, entry):
        top.setdefault(candidate.token, candidate.logprob)
    return top


_BODY = BodyDecoder(CompletionBody, UNSUPPORTED, IGNORED)
ROUTE = GenerationRoute("/v1/completions", "Continue a prompt, or fill in the middle", _BODY, CompletionHandler)
