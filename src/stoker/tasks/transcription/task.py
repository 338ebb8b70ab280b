"""Starts a transcription, whose frames carry its text, segments and progress."""

import secrets
from collections.abc import Mapping
from typing import Any

from stoker.generation.output.completion import Completion
from stoker.generation.pipeline import Pipeline
from stoker.generation.request.types import SchedulingOptions, resolve_priority
from stoker.protocol.request import GenerationRequest
from stoker.tasks.transcription.decoder import WindowDecoder
from stoker.tasks.transcription.options import check_options
from stoker.tasks.transcription.prompts import Prompts
from stoker.tasks.transcription.runner import Transcription
from stoker.tasks.transcription.source import open_audio


def submit_transcription(
    pipeline: Pipeline, audio: Any, given: Mapping[str, Any], scheduling: SchedulingOptions
) -> Completion:
    """`audio` is what `open_audio` takes. Raises RequestError for whatever can be known without decoding it."""
    pipeline.check_task("transcribe")
    assert pipeline.speech
    options = check_options(given)
    tokenizer = pipeline.input_processor.tokenizer
    prompts = Prompts(pipeline.name, pipeline.speech, tokenizer, options)
    temperature = options.get("temperature") or 0.0
    if (seed := options.get("seed")) is None:
        # A request at temperature 0 must repeat without a seed, even if a window falls back to a higher temperature.
        seed = secrets.randbits(53) if temperature else 0
    shared = GenerationRequest(
        rid="",
        prompt_ids=[],
        priority=resolve_priority(scheduling.priority),
        cache_salt=scheduling.cache_salt,
        adapter=pipeline.with_adapter(scheduling.adapter).adapter,
        sampler={"temperature": temperature},
        seed=seed % 2**64,
    )
    decoder = WindowDecoder(pipeline.speech, tokenizer, prompts, shared)
    pipeline.engine.check_room()
    opened = open_audio(audio)  # This may warn, and a Transcription takes the warnings collected so far.
    transcription = Transcription(pipeline.engine, decoder, prompts.language, seed)
    transcription.start(opened, pipeline.speech.window_samples)
    return Completion(transcription, pipeline.name, pipeline)
