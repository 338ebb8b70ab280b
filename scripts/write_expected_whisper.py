"""Rewrite Whisper's expected values with fp32 transformers. Needs torch, transformers and espeak-ng.

Run from the project's root: python -m scripts.write_expected_whisper
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperTimeStampLogitsProcessor

from tests.runtimes.native.families import whisper
from tests.speech import speak

Values = Iterator[tuple[str, Any]]
REAL_MODEL = "openai/whisper-tiny"


def features_of(model: Any, samples: np.ndarray) -> torch.Tensor:
    extractor = WhisperFeatureExtractor(model.config.num_mel_bins)
    length = 2 * model.config.max_source_positions * extractor.hop_length
    features: torch.Tensor = extractor(
        samples, sampling_rate=16_000, max_length=length, return_tensors="pt"
    ).input_features
    return features


def greedy(model: Any, features: torch.Tensor, prompt: list[int], count: int) -> Values:
    """Decodes with timestamps. Each logprob counts only the tokens that the rules allow."""
    settings, end = model.generation_config, model.config.eos_token_id
    rules = WhisperTimeStampLogitsProcessor(SimpleNamespace(**vars(settings) | {"eos_token_id": end}), len(prompt))
    encoded = model.get_encoder()(features)
    ids, logprobs = torch.tensor([prompt]), []
    while len(logprobs) < count and ids[0, -1] != end:
        logits = model(encoder_outputs=encoded, decoder_input_ids=ids).logits[:, -1].clone()
        logits[:, [*settings.suppress_tokens, *range(end + 1, settings.no_timestamps_token_id)]] = -torch.inf
        logprob, token = rules(ids, logits).log_softmax(-1).max(-1)
        ids = torch.cat([ids, token[None]], 1)
        logprobs.append(logprob.item())
    yield "tokens", ids[0].numpy()
    yield "logprobs", np.float32(logprobs)
    logits = model(encoder_outputs=encoded, decoder_input_ids=ids).logits[0]
    yield "logits", logits[:, :: logits.shape[1] // 100].numpy()
    yield "features", features[0].T[:560:9, ::3].numpy()


def values(root: Path) -> Values:
    for variant in whisper.VARIANTS:
        model = WhisperForConditionalGeneration.from_pretrained(whisper.write_whisper(root / variant, variant))
        results = greedy(model, features_of(model, whisper.sound()), whisper.PROMPT, 40)
        yield from ((f"{variant}.{name}", value) for name, value in results)

    # The samples are stored, since espeak-ng's output depends on its version.
    yield "real.samples", (levels := np.round(speak("The kettle is on the stove.") * 127).astype(np.int8))
    model = WhisperForConditionalGeneration.from_pretrained(REAL_MODEL, dtype=torch.float32)
    settings = model.generation_config
    prompt = [settings.decoder_start_token_id, settings.lang_to_id["<|en|>"], settings.task_to_id["transcribe"]]
    results = greedy(model, features_of(model, levels / np.float32(128)), prompt, 40)
    yield from ((f"real.{name}", value) for name, value in results)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        np.savez_compressed(whisper.EXPECTED, **dict(values(Path(scratch))))
