"""One loaded model, as the library and the server both use it: requests in, completions out."""

import hashlib
import weakref
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import cast

from stoker.checks import unsupported
from stoker.engine_client.supervisor import Supervisor
from stoker.errors import ModelError
from stoker.generation.input.multimodal import MultimodalProcessor
from stoker.generation.input.processor import InputProcessor, Prompt
from stoker.generation.output.completion import Completion
from stoker.generation.output.generation import Decoder, FrameTransform, Generation, OnComplete
from stoker.generation.output.processor import OutputProcessor
from stoker.generation.request.types import Chat, Request
from stoker.models.pooling import read_pooling
from stoker.models.reader import open_checkpoint
from stoker.models.tokenizers.loading import open_tokenizer, read_template
from stoker.models.tokenizers.tokenizer import Tokenizer
from stoker.tasks.pooling import wrong_kind
from stoker.tasks.turns.new_turn import submit_in_session
from stoker.tasks.turns.store import LOADED
from stoker.text.template import ChatTemplate
from stoker.wire.handshake import EngineInfo
from stoker.wire.messages import GenerateRequest


class Pipeline:
    """Takes over an engine that has just been started, and loads the tokenizer while that loads the weights."""

    def __init__(self, engine: Supervisor, template_file: Path | None = None) -> None:
        self.engine = engine
        self.name = engine.model.name
        checkpoint = open_checkpoint(engine.model.path)
        self.pooling = read_pooling(checkpoint)
        tokenizer = open_tokenizer(checkpoint)
        template = compile_template(tokenizer, template_file, checkpoint.path)
        registration = engine.connect()
        self.context = registration.max_model_len
        self.offer = registration.stoker or EngineInfo(features=["generate"], device="unknown")
        refusal = wrong_kind(self.name, self.pooling, "generate") if self.pooling else None
        defaults = checkpoint.sampling_defaults
        sight = MultimodalProcessor(checkpoint, tokenizer) if "images" in self.offer.features else None
        self.prompter = InputProcessor(
            tokenizer, template, checkpoint.vocab_size, self.context, defaults, refusal, sight
        )
        self.close = weakref.finalize(self, engine.close)
        LOADED.add(self)

    @cached_property
    def fingerprint(self) -> str:
        """The same for models whose token ids mean the same, however far each pads its vocabulary."""
        pieces = map(self.prompter.tokenizer.token_bytes, range(self.prompter.vocab_size))
        spelled = (b"%d:%d:%b" % (token, len(piece), piece) for token, piece in enumerate(pieces) if piece)
        return hashlib.sha256(b"".join(spelled)).hexdigest()[:32]

    def submit(
        self,
        request: Request,
        *,
        prompts: list[Prompt] | None = None,
        stamp: FrameTransform | None = None,
        keep: OnComplete | None = None,
    ) -> Completion:
        """Raises RequestError before the engine sees any part of a bad request. `prompts` replace the request's own."""
        if request.session:
            if prompts or stamp or keep:
                raise unsupported("session", "A session for this kind of request")
            return submit_in_session(self, request, request.session)
        engine_requests = []
        decoders: dict[str, OutputProcessor] = {}
        prompt_lengths: dict[str, int] = {}
        for prompt in prompts or self.prompter.prompts(request):
            choices = self.prompter.engine_requests(request, prompt)
            engine_requests += choices
            prompt_lengths[cast(str, choices[0].rid)] = len(prompt.ids) + len(prompt.resumed)
            for choice in choices:
                decoders[cast(str, choice.rid)] = OutputProcessor(
                    len(decoders), request, prompt, self.prompter.tokenizer
                )
        source = "messages" if isinstance(request.prompt, Chat) else "prompt"
        names = dict.fromkeys(("input_ids", "multimodal_inputs"), source)
        names |= dict.fromkeys(
            ("json_schema", "regex", "ebnf"), request.constraint.param if request.constraint else "tools"
        )
        return self.start(engine_requests, decoders, prompt_lengths, names, stamp, keep)

    def start(
        self,
        requests: list[GenerateRequest],
        decoders: Mapping[str, Decoder],
        prompt_lengths: dict[str, int],
        field_names: dict[str, str],
        stamp: FrameTransform | None = None,
        keep: OnComplete | None = None,
    ) -> Completion:
        generation = Generation(decoders, prompt_lengths, field_names, self.engine.abort, stamp, keep)
        self.engine.submit(requests, generation)
        return Completion(generation, self.name, self)


def compile_template(tokenizer: Tokenizer, file: Path | None, model: Path) -> ChatTemplate | None:
    source = read_template(file) if file else tokenizer.chat_template
    if source is None:
        return None
    try:
        return ChatTemplate(source, tokenizer.named_tokens, tokenizer.controls)
    except Exception as error:  # Jinja lets Python's own compile errors through
        raise ModelError(f"{file or model}: the chat template does not compile: {error}") from None
