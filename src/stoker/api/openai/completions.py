"""POST /v1/completions"""

from typing import Any

from msgspec import structs

from stoker.api.dialect import Models, required
from stoker.api.openai.exchange import OpenAIExchange, finish_reason
from stoker.checks import checked
from stoker.errors import RequestError
from stoker.generation.frames import Choice, Delta, Frame, Logprob
from stoker.generation.output.completion import Completion
from stoker.generation.request.types import ExtraOutputs, Raw, Sampling, check_raw
from stoker.tasks.infill import Infill, check_infill

_DEFAULT_MAX_TOKENS = 16  # OpenAI's, for this route only


class CompletionExchange(OpenAIExchange):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"
    _infill: Infill | None = None

    def submit(self, models: Models) -> Completion:
        if self._infill is None:
            return super().submit(models)
        infill = structs.replace(self._infill, constraint=self.request.constraint)
        return models.infill(self.model, infill, self.request.sampling, self._scheduling)

    def _take_prompt(self, fields: dict[str, Any], in_session: bool) -> Raw:
        fields.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
        if not isinstance(count := fields.get("logprobs", False), bool):
            fields["top_logprobs"] = checked(count, Sampling.__annotations__["top_logprobs"], "logprobs")
            fields["logprobs"] = True
        if in_session and fields.get("prompt", []) == []:
            fields["prompt"] = ""
        embeds = fields.pop("input_embeds", None)
        prompt = required(fields, "prompt") if embeds is None else fields.pop("prompt", None)
        raw = check_raw(prompt, fields.pop("echo", None), embeds)
        if fields.get("suffix", "") != "" or "fim_mode" in fields:
            others = {"echo": raw.echo, "session": in_session} | {
                name: name in fields for name in ExtraOutputs.__annotations__
            }
            if name := next((name for name, given in others.items() if given), None):
                raise RequestError(f"{name} cannot be combined with suffix", param=name)
            if len(raw.prompts) != 1 or not isinstance(raw.prompts[0], str):
                raise RequestError("With suffix, prompt must be one text", param="prompt")
            self._infill = check_infill(raw.prompts[0], fields.pop("suffix", ""), fields.pop("fim_mode", None))
        return raw

    def _choice(self, choice: Choice | Delta) -> dict[str, Any]:
        return {
            "text": choice.text,
            "logprobs": _logprobs(choice.logprobs) if self._wants_logprobs else None,
            "finish_reason": finish_reason(choice.finish_reason),
        }

    def _chunk_choices(self, frame: Frame) -> list[dict[str, Any]]:
        """A token whose text is held back makes no chunk."""
        news = (delta for delta in frame.choices if delta.text or delta.logprobs or delta.finish_reason)
        return [{"index": delta.index, **self._choice(delta)} for delta in news]

    def _empty_choice(self) -> dict[str, Any]:
        return {"index": 0, "text": "", "logprobs": None, "finish_reason": None}


def _logprobs(entries: list[Logprob]) -> dict[str, Any]:
    return {
        "tokens": [entry.token for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [None if entry.logprob is None else _top(entry) for entry in entries],
        "text_offset": [entry.offset for entry in entries],
    }


def _top(entry: Logprob) -> dict[str, float | None]:
    """The chosen token is always listed. Of two tokens that read the same, the likelier keeps the key."""
    top: dict[str, float | None] = {}
    for candidate in (*entry.top, entry):
        top.setdefault(candidate.token, candidate.logprob)
    return top
