"""A request as the engine's token ids and sampling parameters, with the checks that need the model."""

import secrets
import time
import uuid
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from stoker.checks import countable
from stoker.errors import RequestError
from stoker.generation.input.grammars.reply import grammar_fields
from stoker.generation.input.multimodal import ImagePlaceholder, MultimodalProcessor, images_of, images_unsupported
from stoker.generation.request.types import MAX_CHOICES, Chat, Raw, Request, Sampling
from stoker.images.input import ImageInput
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.protocol.request import DEFAULT_PRIORITY
from stoker.text.chat import ChatFormat
from stoker.text.parser import ParserConfig
from stoker.text.template import ChatTemplate
from stoker.wire.messages import GenerateRequest, ReasoningMarkers, SamplingParams

if TYPE_CHECKING:
    from stoker.images.loader import ProcessedImage

_SAME_ON_THE_WIRE = (
    "temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty",
    "ignore_eos", "stop_token_ids",
)  # fmt: skip


class Prompt(NamedTuple):
    ids: list[int]
    added: int = 0  # leading ids that the caller did not write
    resumed: tuple[int, ...] = ()  # earlier output of the reply, which follows `ids`
    parser_config: ParserConfig = ParserConfig()  # by default, a reply is all content
    images: tuple[ImagePlaceholder, ...] = ()


class InputProcessor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        vocab_size: int,
        context: int,
        sampling_defaults: dict[str, float | int],
        refusal: str | None = None,
        multimodal: MultimodalProcessor | None = None,
    ) -> None:
        """`refusal` says why this model takes no prompts at all."""
        self._refusal = refusal
        self.multimodal = multimodal
        self.tokenizer = tokenizer
        self.template = template
        self.vocab_size = vocab_size
        self.context = context
        self.sampling_defaults = sampling_defaults
        self._format = ChatFormat(template) if template else None

    @property
    def features(self) -> frozenset[str]:
        """Which of "tools" and "thinking" the model can do."""
        if self._format is None:
            return frozenset()
        return frozenset({"tools", "thinking"} if self._format.capabilities.reasoning else {"tools"})

    def render(self, chat: Chat) -> str:
        """The prompt as plain text."""
        return self.tokenizer.controls.unmark(self._prepare(chat)[0])

    def count(self, chat: Chat) -> int:
        """The prompt's tokens, even if they are more than the context holds."""
        return len(self.tokenizer.encode_marked(countable(self._prepare(chat)[0], "messages")))

    def prompts(self, request: Request, encode: Callable[[str], list[int]] | None = None) -> list[Prompt]:
        """`encode` stands in for the tokenizer on a chat's marked text, so that a session can replay stored ids."""
        self._check_generates()
        source = request.prompt
        if isinstance(source, Chat):
            # Whether a conversation opens with BOS is the template's business.
            text, parser_config, processed = self._prepare(
                source, request.constraint is not None, request.sampling.get("n") or 1
            )
            ids = self._encode(text, "messages", encode)
            images = self.multimodal.place(processed, ids) if processed and self.multimodal else ()
            name, prompts = "messages", [Prompt(ids, parser_config=parser_config, images=images)]
        else:
            if len(source.prompts) * (request.sampling.get("n") or 1) > MAX_CHOICES:
                raise RequestError(f"prompt and n ask for more than {MAX_CHOICES} choices", param="prompt")
            name, prompts = "prompt", [self._raw_prompt(prompt) for prompt in source.prompts]
        for ids, *_ in prompts:
            if not ids:
                raise RequestError(f"Invalid {name}: there are no tokens to continue from", param=name)
            self.check_ids(ids, name)
            if len(ids) + (request.sampling.get("max_tokens") != 0) > self.context:
                raise self._overflow(name, str(len(ids)))
        return prompts

    def engine_requests(self, request: Request, prompt: Prompt) -> list[GenerateRequest]:
        """One for each choice of this prompt."""
        sampling = request.sampling
        fields = self._wire_fields(sampling, room=self.context - len(prompt.ids))
        controls = {text: self.tokenizer.encode(text)[-1] for text in prompt.parser_config.controls}
        fields |= grammar_fields(request, prompt.parser_config, controls)
        extras: dict[str, Any] = {"resumed": len(prompt.resumed), "start_by": request.start_by}
        extras |= {
            "priority": request.priority != DEFAULT_PRIORITY and request.priority,
            "cache_salt": request.cache_salt,
        }
        if (budget := sampling.get("thinking_budget")) is not None and (markers := self._markers(prompt.parser_config)):
            fields["thinking_budget"], extras["reasoning"] = min(budget, self.context), msgspec.to_builtins(markers)
        extra_outputs, raw = request.extra_outputs, request.prompt if isinstance(request.prompt, Raw) else Raw([])
        extras = {name: value for name, value in extras.items() if value}
        fields["custom_params"] = {**(extra_outputs.get("custom_params") or {}), **extras} or None
        self.check_ids(scored := list(extra_outputs.get("token_ids_logprob") or ()), "token_ids_logprob")
        seed = secrets.randbits(64) if (given := sampling.get("seed")) is None else given
        logprobs = bool(sampling.get("logprobs") or scored)
        ids = [] if raw.embeds else [*prompt.ids, *prompt.resumed]
        inputs = (
            self.multimodal.wire_fields(prompt.images, ids, request.cache_salt)
            if prompt.images and self.multimodal
            else {"input_ids": ids}
        )
        return [
            GenerateRequest(
                rid=uuid.uuid4().hex,
                **inputs,
                input_embeds=raw.embeds,
                sampling_params=SamplingParams(**fields, seed=(seed + choice) % 2**64),
                return_logprob=logprobs,
                logprob_start_len=0 if logprobs and raw.echo else -1,
                top_logprobs_num=sampling.get("top_logprobs") or 0,
                token_ids_logprob=scored or None,
                return_hidden_states=bool(extra_outputs.get("return_hidden_states")),
                custom_logit_processor=extra_outputs.get("custom_logit_processor"),
                data_parallel_rank=extra_outputs.get("data_parallel_rank"),
                stream=True,
                created_time=time.time(),
            )
            for choice in range(sampling.get("n") or 1)
        ]

    def check_ids(self, ids: Sequence[int], name: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise RequestError(f"Invalid {name}: token ids must be from 0 to {self.vocab_size - 1}", param=name)

    def multimodal_for(self, images: Sequence[ImageInput]) -> MultimodalProcessor:
        if self.multimodal is None:
            raise images_unsupported(images[0])
        return self.multimodal

    def _prepare(
        self, chat: Chat, constrained: bool = False, choices: int = 1
    ) -> "tuple[str, ParserConfig, list[ProcessedImage]]":
        if images := images_of(chat.messages):
            return self.multimodal_for(images).prepare(self._chat_format, chat, constrained=constrained, copies=choices)
        return *self._chat_format.prepare(chat, constrained=constrained), []

    def _check_generates(self) -> None:
        if self._refusal:
            raise RequestError(self._refusal, param="model", code="unsupported_model")

    @property
    def _chat_format(self) -> ChatFormat:
        self._check_generates()
        if self._format is None:
            message = "This model has no chat template for messages: supply one, or send a raw prompt"
            raise RequestError(message, param="messages", code="template_error")
        return self._format

    def _markers(self, parser_config: ParserConfig) -> ReasoningMarkers | None:
        """None if the reply can have no reasoning."""
        form = parser_config.reasoning
        if form is None or (parser_config.start == "after" and not form.reopens):
            return None
        closing_ids = self.tokenizer.encode_continuation(self.tokenizer.controls.mark(self._chat_format.closing))
        return ReasoningMarkers(form.open, form.close, parser_config.start == "inside", closing_ids)

    def _raw_prompt(self, prompt: str | list[int]) -> Prompt:
        if not isinstance(prompt, str):
            return Prompt(prompt)
        written = self._encode(self.tokenizer.controls.mark(prompt), "prompt")
        ids = self.tokenizer.with_bos(written)
        return Prompt(ids, len(ids) - len(written))

    def _encode(self, marked: str, name: str, encode: Callable[[str], list[int]] | None = None) -> list[int]:
        # Tokenizing megabytes takes seconds and far more memory than the text does.
        if len(marked) > self.context * self.tokenizer.longest_token:
            raise self._overflow(name, f"more than {self.context}")
        return (encode or self.tokenizer.encode_marked)(marked)

    def _overflow(self, name: str, count: str) -> RequestError:
        # Clients recognise this opening, and shorten their history.
        message = (
            f"This model's maximum context length is {self.context} tokens. However, your {name} resulted in "
            f"{count} tokens, which leaves no room for a reply. Please reduce the length of the {name}."
        )
        return RequestError(message, param=name, code="context_length_exceeded")

    def _wire_fields(self, sampling: Sampling, room: int) -> dict[str, Any]:
        given: dict[str, Any] = {**self.sampling_defaults, **sampling}
        fields = {name: given[name] for name in _SAME_ON_THE_WIRE if name in given}
        if not 0 < fields.get("top_k", -1) < self.vocab_size:
            fields["top_k"] = -1
        if fields.get("top_p") == 0:  # the smallest nucleus is the best token alone
            fields |= {"top_p": 1.0, "top_k": 1}
        fields["max_new_tokens"] = limit = min(given.get("max_tokens", room), room)
        fields["min_new_tokens"] = given.get("min_tokens", 0)
        if fields["min_new_tokens"] > limit:
            raise RequestError(f"min_tokens is more than the {limit} tokens this reply may have", param="min_tokens")
        self.check_ids(given.get("stop_token_ids", ()), "stop_token_ids")
        if bias := given.get("logit_bias"):
            self.check_ids(list(bias), "logit_bias")
            fields["logit_bias"] = {str(token): value for token, value in bias.items()}
        return fields
