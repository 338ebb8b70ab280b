"""A loaded model, which turns requests into completions for the library and the server."""

import copy
import hashlib
import logging
import threading
import weakref
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from stoker.engine_client.supervisor import Supervisor
from stoker.errors import ModelError, RequestError
from stoker.generation.adapters import Adapters, load_adapter
from stoker.generation.feeder import Feeder
from stoker.generation.input.multimodal import MultimodalProcessor
from stoker.generation.input.processor import InputProcessor, Prompt
from stoker.generation.input.template_check import read_checked_template
from stoker.generation.output.budget import ReplyBudget
from stoker.generation.output.completion import Completion
from stoker.generation.output.generation import FrameTransform, Generation, OnComplete
from stoker.generation.output.processor import output_processors
from stoker.generation.preset import Preset
from stoker.generation.request.types import MAX_CHOICES, Chat, Request
from stoker.images.allowlist import EMPTY_ALLOWLIST, MediaAllowlist
from stoker.models.pooling import read_named_reranker, read_pooling
from stoker.models.reader import open_checkpoint
from stoker.models.speech import read_speech
from stoker.models.tokenizers.loading import open_tuned_tokenizer, read_adapter_chat
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.options import ChatDefaults
from stoker.protocol.engine import EngineInfo, Forget
from stoker.protocol.request import EngineRequest, GenerationRequest
from stoker.sessions.records import Erased
from stoker.text.template import ChatTemplate

log = logging.getLogger(__name__)

_LOADED: "weakref.WeakSet[Pipeline]" = weakref.WeakSet()
_loaded_lock = threading.Lock()
_KINDS = {
    "generate": "a model that generates text",
    "embed": "an embedding model",
    "rerank": "a reranking model",
    "transcribe": "a speech-to-text model",
}


class Pipeline:
    """Turns a `Request` into engine requests, and returns its `Completion`."""

    def __init__(
        self,
        engine: Supervisor,
        template_file: Path | None = None,
        allowlist: MediaAllowlist = EMPTY_ALLOWLIST,
        defaults: ChatDefaults | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        """Takes ownership of a starting engine, and loads the tokenizer while the engine loads the weights."""
        self.engine = engine
        self.name = engine.model.name
        # A server sets this, to limit the number of prompts and a reply's size. A program's memory is its own.
        self.bounds_requests = False
        checkpoint = open_checkpoint(engine.model.path)
        pooling = read_pooling(checkpoint)
        self.pooling = pooling or read_named_reranker(checkpoint)
        self.speech = read_speech(checkpoint)
        # A reranker that is known only by its name can also generate.
        self.task = "transcribe" if self.speech else self.pooling.task if self.pooling else "generate"
        default = engine.model.adapter  # It serves the requests that name no adapter.
        tokenizer = open_tuned_tokenizer(checkpoint, default)
        template = compile_template(tokenizer, template_file, default or checkpoint.path)
        self._model_ends = self.end_tokens = checkpoint.end_tokens
        if default:
            self.end_tokens |= read_adapter_chat(default).end_tokens(tokenizer)
        spec = engine.connect()
        self.adapter = load_adapter(engine, default) if default else None
        self.adapters = adapters or Adapters(engine.adapter_paths)
        self.adapters.load_all(engine)
        self._original: Pipeline | None = None
        self._template_source = None if template_file else (tokenizer.chat_template or "").strip()
        for name in self.adapters.by_name:
            if problem := self.template_mismatch(name):
                log.warning("%s: %s", name, problem)
        self.context = spec.context
        self.engine_info = spec.info or EngineInfo(features=["generate"], device="unknown")
        wrong_task_error = wrong_task_message(self.name, self.task, "generate") if pooling or self.speech else None
        takes_images = "images" in self.engine_info.features
        multimodal = MultimodalProcessor(checkpoint, tokenizer, allowlist) if takes_images else None
        self.input_processor = InputProcessor(
            tokenizer,
            template,
            checkpoint.vocab_size,
            self.context,
            checkpoint.sampling_defaults,
            wrong_task_error,
            multimodal,
            defaults or ChatDefaults(),
            checkpoint.system_prompt,
        )
        self.close = weakref.finalize(self, engine.close)
        with _loaded_lock:
            _LOADED.add(self)

    def check_task(self, task: str) -> None:
        """Refuses to embed, rerank or transcribe with a model of another kind."""
        if task != self.task:
            raise RequestError(wrong_task_message(self.name, self.task, task), param="model", code="unsupported_model")

    def with_adapter(self, name: str | None) -> "Pipeline":
        """Returns a pipeline that shares everything with this one, but has the adapter's name and applies it."""
        if name is None:
            return self
        adapted = self._copy()
        adapted.name, adapted.adapter = name, self.adapters.find(name)
        own_ends = self.adapters.chats[adapted.adapter.path].end_tokens(self.input_processor.tokenizer)
        adapted.end_tokens = self._model_ends | own_ends
        return adapted

    def with_preset(self, preset: Preset | None) -> "Pipeline":
        """Returns a pipeline that shares everything with this one, but has the preset's name and defaults."""
        if preset is None:
            return self
        changed, inputs = self._copy(), self.input_processor
        changed.name = preset.name
        changed.input_processor = inputs.configured(inputs.sampling_defaults | preset.sampling, preset.system)
        return changed

    def without_defaults(self, names: Collection[str]) -> "Pipeline":
        """For a request that asks for no token limit or no seed, where leaving the field out would give a preset's."""
        defaults = self.input_processor.sampling_defaults
        if defaults.keys().isdisjoint(names):
            return self
        changed = self._copy()
        kept = {name: value for name, value in defaults.items() if name not in names}
        changed.input_processor = self.input_processor.configured(kept)
        return changed

    def _copy(self) -> "Pipeline":
        copied = copy.copy(self)
        copied._original = self._original or self  # The engine is closed when the original is collected.
        return copied

    def resolve_adapter(self, request: Request) -> tuple["Pipeline", Request]:
        """Returns the pipeline for the request's adapter, and the request without the name, which is looked up once."""
        if request.adapter is None:
            return self, request
        return self.with_adapter(request.adapter), replace(request, adapter=None)

    def template_mismatch(self, name: str) -> str:
        """Returns a warning if the adapter was saved with another chat template, unless the user chose a template."""
        saved = self.adapters.chats[self.adapters.find(name).path].template
        if self._template_source is None or not saved or saved.strip() == self._template_source:
            return ""
        advice = "load the adapter as the model, or name its template with the option chat_template"
        return f"The adapter's own chat template differs from the model's, and is not used; {advice}"

    @cached_property
    def vocab_hash(self) -> str:
        """A hash of each token's id and bytes. It ignores the vocabulary's padding."""
        if self._original:
            return self._original.vocab_hash
        pieces = self.input_processor.tokenizer.all_token_bytes(self.input_processor.vocab_size)
        entries = (b"%d:%d:%b" % (token, len(piece), piece) for token, piece in enumerate(pieces) if piece)
        return hashlib.sha256(b"".join(entries)).hexdigest()[:32]

    def submit(
        self,
        request: Request,
        *,
        prompts: list[Prompt] | None = None,
        transform: FrameTransform | None = None,
        on_complete: OnComplete | None = None,
    ) -> Completion:
        """Raises RequestError before any part of a bad request is sent. Given `prompts` are used without rendering."""
        if request.adapter is not None:
            adapted, request = self.resolve_adapter(request)
            return adapted.submit(request, prompts=prompts, transform=transform, on_complete=on_complete)
        request = self.input_processor.with_defaults(request)
        prompts = prompts or self.input_processor.prompts(request, limited=self.bounds_requests)
        engine_requests = self.input_processor.engine_requests(request, *prompts)
        self._apply_adapter(engine_requests)
        if self.bounds_requests:
            budget = ReplyBudget(request, engine_requests, self.engine_info.hidden_size or 0)
            transform = budget.enforced_before(transform)
        rids = [choice.rid for choice in engine_requests]
        processors = dict(zip(rids, output_processors(request, prompts, self.input_processor.tokenizer), strict=True))
        first_choices = zip(rids[:: len(rids) // len(prompts)], prompts, strict=True)
        prompt_lengths = {rid: len(prompt.ids) + len(prompt.resumed) for rid, prompt in first_choices}
        source = "messages" if isinstance(request.prompt, Chat) else "prompt"
        constraint = request.constraint.param if request.constraint else "tools"
        names = dict.fromkeys(("prompt_ids", "images"), source)
        names |= dict.fromkeys(("json_schema", "regex", "ebnf"), constraint)
        seed = _reported_seed(request.sampling.get("seed"), engine_requests[:: len(rids) // len(prompts)])
        generation = Generation(processors, prompt_lengths, names, self.engine.abort, transform, on_complete, seed)
        if len(engine_requests) <= MAX_CHOICES:
            return self.start(engine_requests, generation)
        Feeder(self.engine, engine_requests, generation).start()
        return Completion(generation, self.name, self)

    def _apply_adapter(self, choices: Sequence[GenerationRequest]) -> None:
        """The engine knows only the model's end tokens, so an adapter's own become stop tokens."""
        stop_ids = choices[0].stop_token_ids
        if (own_ends := self.end_tokens - self._model_ends) and not choices[0].ignore_eos:
            stop_ids = sorted(own_ends.union(stop_ids or ()))
        for choice in choices:
            choice.adapter, choice.stop_token_ids = self.adapter, stop_ids

    def start(self, requests: Sequence[EngineRequest], generation: Generation) -> Completion:
        self.engine.submit(requests, generation)
        return Completion(generation, self.name, self)

    def forget(self, erased: Erased) -> None:
        """Drops the cached KV blocks and image tiles of a deleted token sequence, if it is in this vocabulary."""
        vocab_hash, token_ids, keep, cache_salt, media = erased
        if self.engine.closed:
            self.engine.close()  # An engine that is exiting may still write blocks to disk, so this waits for it.
        elif vocab_hash == self.vocab_hash:
            self.engine.forget(Forget(list(token_ids), keep, cache_salt, list(media)))
            if media and self.input_processor.multimodal:
                self.input_processor.multimodal.forget()


def forget_in_loaded_models(erased: Sequence[Erased]) -> None:
    """Any thread may call this, before it erases the sequences' files from the disk cache.

    A model that is still loading has served no request, and so holds nothing. An engine that is restarting is told
    when it has joined.
    """
    with _loaded_lock:
        pipelines = list(_LOADED)
    for pipeline in pipelines:
        for sequence in erased:
            pipeline.forget(sequence)


def wrong_task_message(name: str, own_task: str, task: str) -> str:
    return f"{name} is {_KINDS[own_task]}, and this request needs {_KINDS[task]}"


def compile_template(tokenizer: Tokenizer, file: Path | None, model: Path) -> ChatTemplate | None:
    source = read_checked_template(file) if file else tokenizer.chat_template
    if source is None:
        return None
    try:
        return ChatTemplate(source, tokenizer.named_tokens, tokenizer.controls)
    except Exception as error:  # Jinja lets Python's own compile errors through
        raise ModelError(f"{file or model}: the chat template does not compile: {error}") from None


def _reported_seed(given: int | None, first_choices: Sequence[GenerationRequest]) -> int | None:
    """Returns the seed that repeats the reply. There is none if several prompts have each drawn their own."""
    if given is not None and -(2**63) <= given < 0:  # Its unsigned form would be too large for JavaScript.
        return given
    seeds = {choice.seed for choice in first_choices}
    return seeds.pop() if len(seeds) == 1 else None
