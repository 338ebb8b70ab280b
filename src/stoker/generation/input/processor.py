"""Renders and tokenizes a request, runs the checks that need the model, and builds the engine's requests."""

import copy
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from stoker.checks import MAX_COUNTED_LENGTH, MAX_PROMPT_TOKENS, require_at_most
from stoker.errors import RequestError
from stoker.generation.input.chat_format import ChatFormat
from stoker.generation.input.grammars.reply import reply_grammar
from stoker.generation.input.multimodal import (
    ImagePlaceholder,
    MultimodalProcessor,
    PreparedChat,
    has_result_images,
    images_of,
    without_unusable_images,
)
from stoker.generation.input.truncation import drop_oldest
from stoker.generation.preset import REQUEST_FIELDS
from stoker.generation.request.types import MAX_CHOICES, Chat, Raw, Request, Sampling, with_seed
from stoker.images.input import ImageInput
from stoker.images.limits import MAX_COUNT
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.options import ChatDefaults
from stoker.protocol.request import MAX_SCORED_IDS, GenerationRequest, LogprobParams, ReasoningMarkers
from stoker.protocol.sampling import PENALTIES, SAMPLER_FIELDS, TUNING_FIELDS, SamplerParams, any_set
from stoker.request_warnings import collect_warnings, warn
from stoker.text.parser import ParserConfig
from stoker.text.template import ChatTemplate

_USUAL_TOKEN_LENGTH = 8  # characters; few texts have a longer average
_MIN_COUNTED = 1 << 16


class Prompt(NamedTuple):
    ids: list[int]
    added: int = 0  # leading ids that the caller did not write
    resumed: tuple[int, ...] = ()  # earlier output of the reply, which follows `ids`
    parser_config: ParserConfig = ParserConfig()  # by default, a reply is all content
    images: tuple[ImagePlaceholder, ...] = ()


@dataclass(eq=False)
class InputProcessor:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    vocab_size: int
    context: int
    sampling_defaults: dict[str, Any]
    wrong_task_error: str | None = None  # the error message, if the model cannot generate
    multimodal: MultimodalProcessor | None = None
    chat_defaults: ChatDefaults = field(default_factory=ChatDefaults)
    system_prompt: str = ""  # for a conversation that begins with none

    def __post_init__(self) -> None:
        variables = self.chat_defaults.chat_template_kwargs
        self._format = ChatFormat(self.template, variables, self.system_prompt) if self.template else None

    @property
    def features(self) -> frozenset[str]:
        """Which of "tools" and "thinking" the model supports."""
        if self._format is None:
            return frozenset()
        return frozenset({"tools", "thinking"} if self._format.capabilities.reasoning else {"tools"})

    def configured(self, sampling_defaults: dict[str, Any], system_prompt: str = "") -> "InputProcessor":
        """Returns a copy with these defaults in place of its own. An empty system prompt keeps its own."""
        changed = copy.copy(self)
        changed.sampling_defaults = sampling_defaults
        if system_prompt and self._format:
            changed.system_prompt, changed._format = system_prompt, self._format.with_system_prompt(system_prompt)
        return changed

    def with_defaults(self, request: Request, names: Collection[str] = REQUEST_FIELDS) -> Request:
        """Fills in the defaults that the sampler does not read: a preset's, and then the route's."""
        defaults = {name: self.sampling_defaults[name] for name in names if name in self.sampling_defaults}
        if not (defaults or request.route_defaults):
            return request
        return replace(request, sampling={**request.route_defaults, **defaults, **request.sampling}, route_defaults={})

    def render(self, chat: Chat) -> str:
        return self.tokenizer.controls.unmark(self._marked_text(chat))

    def render_request(self, request: Request) -> str:
        """Unlike `render`, this follows the request's truncation too, and so gives the text that `prompts` encodes."""
        assert isinstance(request.prompt, Chat)
        return self.tokenizer.controls.unmark(self._prepare(self._fitted(request, request.prompt))[0])

    def count(self, chat: Chat) -> int:
        """Counts the prompt's tokens, even if they exceed the context."""
        return sum(map(len, self.tokenizer.encode_parts(self._marked_text(chat), "messages", marked=True)))

    def truncates(self, chat: Chat) -> bool:
        return chat.truncation == "auto" if chat.truncation else self.chat_defaults.overflow == "drop-oldest"

    def default_date(self, unix_seconds: float) -> str | None:
        return self._chat_format.default_date(unix_seconds)

    def prompt_limit(self, request: Request) -> int:
        """Returns the length to which a prompt is truncated. It leaves up to an eighth of the context for the reply."""
        room = min(self.with_defaults(request).sampling.get("max_tokens", self.context) or 0, self.context // 8)
        return self.context - max(1, room, request.sampling.get("min_tokens") or 0)

    def prompts(
        self, request: Request, encode: Callable[[str], list[int]] | None = None, *, limited: bool = True
    ) -> list[Prompt]:
        """`encode` replaces the tokenizer for a chat, so that a caller can reuse stored ids.

        Unless `limited`, a request may have any number of prompts.
        """
        self.check_generates()
        source = request.prompt
        choices = request.sampling.get("n") or 1
        name = "messages" if isinstance(source, Chat) else "prompt"
        if isinstance(source, Chat):
            # A conversation that is too long to render gets the error on which clients shorten their history.
            contents = (message["content"] for message in source.messages)
            if sum(len(one) for one in contents if isinstance(one, str)) > MAX_COUNTED_LENGTH:
                raise self._overflow(name, f"more than {self.context}")
            source = self._fitted(request, source)
            text, parser_config, processed = self._prepare(source, request.constraint is not None, choices)
            if encode:
                self.check_length(text, name, marked=True)
            ids = encode(text) if encode else self.encode(text, name, marked=True)  # only the template adds BOS
            images = self.multimodal.place(processed, ids) if processed and self.multimodal else ()
            prompts = [Prompt(ids, parser_config=parser_config, images=images)]
        else:
            if limited and len(source.prompts) * choices > MAX_CHOICES:
                raise RequestError(f"prompt and n ask for more than {MAX_CHOICES} choices", param="prompt")
            prompts = self._raw_prompts(source.prompts, limited)
            if source.logprob_start >= (shortest := min(len(one.ids) for one in prompts)) > 0:
                message = f"logprob_start_len must be less than the prompt's {shortest} tokens"
                raise RequestError(message, param="logprob_start_len")
        min_reply_tokens = 0 if request.sampling.get("max_tokens") == 0 else 1
        for ids, *_ in prompts:
            if not ids:
                raise RequestError(f"Invalid {name}: there are no tokens to continue from", param=name)
            self.check_ids(ids, name)
            if len(ids) + min_reply_tokens > self.context:
                raise self._overflow(name, str(len(ids)))
        return prompts

    def engine_requests(self, request: Request, *prompts: Prompt) -> list[GenerationRequest]:
        """Returns one request for each choice of each prompt. What they have in common is held once."""
        shared = self._shared_request(request, prompts[0])
        choices = [choice for prompt in prompts for choice in self._choices(shared, request, prompt)]
        choices[-1].more_choices = False
        return choices

    def _shared_request(self, request: Request, prompt: Prompt) -> GenerationRequest:
        """Only raw prompts come several at a time, so all prompts have this one's parser config."""
        sampling = request.sampling
        extra = request.extra_outputs
        raw = request.prompt if isinstance(request.prompt, Raw) else Raw([])
        stop_ids = sampling.get("stop_token_ids")
        logit_bias = dict(sampling.get("logit_bias") or {})
        scored_ids = list(extra.get("token_ids_logprob") or ())
        if len(scored_ids) > MAX_SCORED_IDS:
            raise RequestError(f"token_ids_logprob holds at most {MAX_SCORED_IDS} ids", param="token_ids_logprob")
        self.check_ids(stop_ids or (), "stop_token_ids")
        self.check_ids(list(logit_bias), "logit_bias")
        self.check_ids(scored_ids, "token_ids_logprob")
        controls = {text: self.tokenizer.encode(text)[-1] for text in prompt.parser_config.controls}
        shared = GenerationRequest(
            rid="",
            prompt_ids=[],
            more_choices=True,
            input_embeds=raw.embeds,
            priority=request.priority,
            cache_salt=request.cache_salt,
            created_time=time.time(),
            data_parallel_rank=extra.get("data_parallel_rank"),
            sampler=self._sampler_params(sampling),
            logit_bias=logit_bias,
            custom_logit_processor=extra.get("custom_logit_processor"),
            custom_params=dict(extra.get("custom_params") or {}),
            grammar=reply_grammar(request, prompt.parser_config, controls),
            min_tokens=sampling.get("min_tokens") or 0,
            stop_token_ids=None if stop_ids is None else list(dict.fromkeys(stop_ids)),
            ignore_eos=bool(sampling.get("ignore_eos")),
            start_by=request.start_by,
            return_progress=request.return_progress,
            return_hidden_states=bool(extra.get("return_hidden_states")),
        )
        if sampling.get("logprobs") or scored_ids:
            start = raw.logprob_start if raw.echo else -1
            shared.logprobs = LogprobParams(sampling.get("top_logprobs") or 0, start, scored_ids or None)
        if (budget := sampling.get("thinking_budget")) is not None:
            shared.reasoning = self._reasoning_markers(prompt.parser_config)
            shared.thinking_budget = min(budget, self.context) if shared.reasoning else None
        return shared

    def _choices(self, shared: GenerationRequest, request: Request, prompt: Prompt) -> list[GenerationRequest]:
        sampling = request.sampling
        room = self.context - len(prompt.ids)
        max_tokens = min(sampling.get("max_tokens") or 0, room) if "max_tokens" in sampling else room
        if (sampling.get("max_tokens") or 0) > room:
            warn("lowered_value", "max_tokens", f"max_tokens was lowered to {room}, which is what the context has left")
        if shared.min_tokens > max_tokens:
            message = f"min_tokens is more than the {max_tokens} tokens this reply may have"
            raise RequestError(message, param="min_tokens")
        prompt_ids = [] if shared.input_embeds else prompt.ids
        shared = replace(shared, prompt_ids=prompt_ids, output_ids=list(prompt.resumed), max_tokens=max_tokens)
        if prompt.images and self.multimodal:  # Decoding images is slow, so it follows every other check.
            shared.images = self.multimodal.tiles(prompt.images, request.cache_salt)
        seed = cast(int, with_seed(request).sampling["seed"])  # Without one, each prompt draws its own.
        choices = range(sampling.get("n") or 1)
        return [replace(shared, rid=uuid.uuid4().hex, seed=(seed + choice) % 2**64) for choice in choices]

    def check_ids(self, ids: Sequence[int], name: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise RequestError(f"Invalid {name}: token ids must be from 0 to {self.vocab_size - 1}", param=name)

    def check_length(self, text: str, name: str, *, marked: bool = False) -> None:
        """Refuses a text that is far too long for the context, for a caller that would tokenize all of it."""
        if len(text) > _USUAL_TOKEN_LENGTH * self.context:
            self.encode(text, name, marked=marked)

    def multimodal_for(self, images: Sequence[ImageInput]) -> MultimodalProcessor:
        if self.multimodal is None:
            raise images[0].unsupported()
        return self.multimodal

    def _prepare(self, chat: Chat, constrained: bool = False, choices: int = 1) -> PreparedChat:
        if images := images_of(chat.messages):
            return self.multimodal_for(images).prepare(self._chat_format, chat, constrained=constrained, copies=choices)
        return *self._chat_format.prepare(chat, constrained=constrained), []

    def _fitted(self, request: Request, chat: Chat) -> Chat:
        """Returns the chat without the old turns that may be dropped, and without the images that become notes."""
        if self.truncates(chat):
            chat = drop_oldest(chat, self.prompt_limit(request), self.context, self._bounded_count, self._count_text)
        with collect_warnings():  # Decoding images is slow, so it is skipped for a prompt that will be refused.
            decodes = self.multimodal and has_result_images(chat) and self._bounded_count(chat) < self.context
        return without_unusable_images(chat, self.multimodal, request.cache_salt if decodes else None)

    def _marked_text(self, chat: Chat) -> str:
        return self._prepare(without_unusable_images(chat, self.multimodal))[0]

    def _bounded_count(self, chat: Chat) -> int:
        """Like `count`, but stops once the prompt fills the context. Too many images fill it too."""
        if self.multimodal and self.truncates(chat) and len(images_of(chat.messages)) > MAX_COUNT:
            return self.context
        return self._count_text(self._marked_text(chat))

    def _count_text(self, marked: str) -> int:
        return len(self.tokenizer.encode_up_to(marked, self.context, "messages", marked=True))

    def check_generates(self) -> None:
        if self.wrong_task_error:
            raise RequestError(self.wrong_task_error, param="model", code="unsupported_model")

    @property
    def _chat_format(self) -> ChatFormat:
        self.check_generates()
        if self._format is None:
            message = "This model has no chat template for messages: supply one, or send a raw prompt"
            raise RequestError(message, param="messages", code="template_error")
        return self._format

    def _reasoning_markers(self, parser_config: ParserConfig) -> ReasoningMarkers | None:
        """Returns None if the reply can have no reasoning."""
        fmt = parser_config.reasoning
        if fmt is None or (parser_config.start == "after" and not fmt.reopens):
            return None
        closing_ids = self.tokenizer.encode_continuation(self.tokenizer.controls.mark(self._chat_format.closing))
        return ReasoningMarkers(fmt.open, fmt.close, parser_config.start == "inside", closing_ids)

    def _raw_prompts(self, given: list[str | list[int]], limited: bool) -> list[Prompt]:
        prompts = []
        total = 0
        for prompt in map(self._raw_prompt, given):
            prompts.append(prompt)
            total += len(prompt.ids)
            if len(prompt.ids) > self.context:
                raise self._overflow("prompt", str(len(prompt.ids)))
            if limited:
                require_at_most(total, MAX_PROMPT_TOKENS, "prompt", "tokens in all")
        return prompts

    def _raw_prompt(self, prompt: str | list[int]) -> Prompt:
        if not isinstance(prompt, str):
            return Prompt(prompt)
        written = self.encode(prompt, "prompt")
        ids = self.tokenizer.with_bos(written)
        return Prompt(ids, len(ids) - len(written))

    def encode(self, text: str, name: str, *, marked: bool = False) -> list[int]:
        """Counts some way beyond the context, so that the error can tell a client how much to drop."""
        limit = max(2 * self.context, _MIN_COUNTED)
        if len(text) <= self.context * self.tokenizer.longest_token:
            ids = self.tokenizer.encode_up_to(text, limit, name, marked=marked)
            if len(ids) <= limit:
                return ids
        raise self._overflow(name, f"more than {self.context}")

    def _overflow(self, name: str, count: str) -> RequestError:
        # Clients match the start of this message, and then shorten their history.
        message = (
            f"This model's maximum context length is {self.context} tokens. However, your {name} resulted in "
            f"{count} tokens, which leaves no room for a reply. Please reduce the length of the {name}."
        )
        return RequestError(message, param=name, code="context_length_exceeded")

    def _sampler_params(self, sampling: Sampling) -> SamplerParams:
        given: dict[str, Any] = {**self.sampling_defaults, **sampling}
        # What has no effect is left out, so that an engine that lacks the field can still take the request.
        unused = {*PENALTIES, "repeat_last_n"} if given.get("repeat_last_n") == 0 else set()
        unused |= {name for name, switches in TUNING_FIELDS.items() if not any_set(given, switches)}
        unused |= {name for name in ("top_n_sigma", "bad_words") if not given.get(name)}
        params = cast(SamplerParams, {name: given[name] for name in SAMPLER_FIELDS if name in given.keys() - unused})
        if not 0 < params.get("top_k", -1) < self.vocab_size:
            params["top_k"] = -1
        if params.get("top_p") == 0:  # The smallest nucleus is the best token alone.
            params.update({"top_p": 1.0, "top_k": 1})
        return params
