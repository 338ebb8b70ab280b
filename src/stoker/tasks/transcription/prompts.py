"""Builds the decoder's prompts for one transcription."""

from stoker.checks import countable
from stoker.errors import RequestError
from stoker.models.speech import Speech
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.request_warnings import warn
from stoker.tasks.transcription.languages import language_code
from stoker.tasks.transcription.options import TranscriptionOptions


class Prompts:
    """Raises RequestError for options that the model cannot follow."""

    def __init__(self, model: str, speech: Speech, tokenizer: Tokenizer, options: TranscriptionOptions) -> None:
        self._speech = speech
        self.language_ids = {tokenizer.decode([token]).strip("<|>"): token for token in speech.languages}
        given = options.get("language") or (speech.language if speech.multilingual else "")
        self.language = language_code(given) or None  # None if it must be detected
        if not speech.multilingual:
            if options.get("translate"):
                message = f"{model} knows only English, and so cannot translate"
                raise RequestError(message, param="model", code="unsupported_model")
            if self.language not in (None, "en"):
                raise RequestError(f"Invalid language: {model} knows only English (en)", param="language")
            self.language = "en"
        elif self.language and self.language not in self.language_ids:
            known = ", ".join(sorted(self.language_ids))
            message = f"Invalid language {given!r}: {model} takes these ISO 639 codes: {known}"
            raise RequestError(message, param="language")
        if options.get("translate") and not speech.translates:
            message = f"{model} was not trained to translate, and may answer in the spoken language"
            warn("unreliable_transcript", "model", message)
        self._task = speech.translate if options.get("translate") else speech.transcribe
        self._audio = [0] * speech.audio_positions
        self._previous = _previous_text(options.get("prompt") or "", speech, tokenizer)

    def for_detection(self) -> list[int]:
        return [*self._audio, self._speech.start]

    def for_text(self, language: str) -> list[int]:
        named = [self.language_ids[language], self._task] if self._speech.multilingual else []
        return [*self._audio, *self._previous, self._speech.start, *named]


def _previous_text(prompt: str, speech: Speech, tokenizer: Tokenizer) -> list[int]:
    """The model reads a prompt as the text before the window, so it is the prompt's end that is kept."""
    if not (text := countable(prompt, "prompt").strip()):
        return []
    limit = speech.text_positions // 2 - 1
    ids = tokenizer.encode_marked(f" {text}"[-(limit + 1) * tokenizer.longest_token :])
    if len(ids) > limit:
        warn("truncated_input", "prompt", f"prompt was truncated to its last {limit} tokens")
    return [speech.start_of_previous, *ids[-limit:]]
