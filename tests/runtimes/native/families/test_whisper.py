"""Whisper's features, logits and greedy tokens are those of transformers."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from stoker.engine.engine import Engine
from stoker.errors import ModelError
from stoker.models.footprint import estimate
from stoker.models.reader import open_checkpoint
from stoker.models.runnable import check_runnable
from stoker.models.speech import read_speech
from stoker.models.suppressed_tokens import suppressed_tokens
from stoker.options import EngineOptions
from stoker.runtimes.loading import load_runtime
from stoker.runtimes.native.dry_run import graph_refusal
from tests.engine.driving import request, run_one
from tests.runtimes.forward import load
from tests.runtimes.native.families.whisper import EXPECTED, NO_TIMESTAMPS, VARIANTS, logits_after, sound, write_whisper

STORED = np.load(EXPECTED)


@pytest.fixture(params=[*VARIANTS, "real"])
def case(request, tmp_path):
    """Returns the model's path, the samples and the expected values."""
    name = request.param
    expected = {key.partition(".")[2]: STORED[key] for key in STORED if key.startswith(f"{name}.")}
    if name == "real":
        source = request.getfixturevalue("speech_model_path")
        return in_float16(source, tmp_path), expected["samples"] / np.float32(128), expected
    return write_whisper(tmp_path, name), sound(), expected


def in_float16(source, folder):
    """The real weights are float16 values in a float32 file, which the option `bf16` would round."""
    for name in ("config.json", "generation_config.json"):
        shutil.copyfile(source / name, folder / name)
    tensors = load_file(source / "model.safetensors")
    save_file({name: values.astype(np.float16) for name, values in tensors.items()}, folder / "model.safetensors")
    return folder


def relative_error(runtime, samples, expected):
    logits = logits_after(runtime, samples, expected["tokens"].tolist())
    pair = logits[:, :: logits.shape[1] // 100], expected["logits"]
    found, wanted = (rows - rows.mean(1, keepdims=True) for rows in pair)  # A shift changes no probability.
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def test_float_weights_give_the_features_logits_and_tokens_of_transformers(case):
    path, samples, expected = case
    runtime, checkpoint = load(path, weights="bf16", device="cpu"), open_checkpoint(path)
    np.testing.assert_allclose(runtime.log_mel(samples)[:560:9, ::3], expected["features"], atol=2e-5)
    assert relative_error(runtime, samples, expected) < 2e-3

    engine = Engine(runtime, checkpoint.end_tokens, suppressed=suppressed_tokens(checkpoint))
    prompt = [0] * runtime.capabilities.speech.audio_positions + expected["tokens"][:3].tolist()
    outcome = run_one(engine, request("a", prompt, 40, audio=samples, temperature=0))
    assert outcome.tokens == expected["tokens"][3:].tolist()
    logprobs = [score[0] for score in outcome.scores]
    np.testing.assert_allclose(logprobs, expected["logprobs"], atol=0.02)  # KV has 16 bits.


def test_quantized_weights_stay_close(case):
    path, samples, expected = case
    assert relative_error(load(path, device="cpu"), samples, expected) < 0.07


@pytest.mark.parametrize(
    ("vocab_size", "start", "languages", "no_timestamps"),
    [(51864, 50257, 99, 50362), (51865, 50258, 99, 50363), (51866, 50258, 100, 50364)],
    ids=["English only", "multilingual", "large-v3 and turbo"],
)
def test_special_tokens_follow_from_the_vocabulary(tmp_path, vocab_size, start, languages, no_timestamps):
    config = json.loads((write_whisper(tmp_path) / "config.json").read_text())
    config |= {"vocab_size": vocab_size, "max_source_positions": 1500}
    config |= {"decoder_start_token_id": start, "eos_token_id": start - 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").unlink()
    speech = read_speech(open_checkpoint(tmp_path))
    assert (len(speech.languages), speech.no_timestamps) == (languages, no_timestamps)
    assert (speech.multilingual, speech.timestamps.stop) == (vocab_size > 51864, vocab_size)


def test_a_longer_vocabulary_takes_its_special_tokens_from_the_tokenizer(tmp_path, caplog):
    path = write_whisper(tmp_path, vocab_size=384)
    (path / "generation_config.json").unlink()
    added = {"added_tokens_decoder": {NO_TIMESTAMPS: {"content": "<|notimestamps|>"}}}
    (path / "tokenizer_config.json").write_text(json.dumps(added))
    assert load(path).capabilities.speech.no_timestamps == NO_TIMESTAMPS
    assert "never writes the 13 tokens that follow its timestamps" in caplog.text


@pytest.mark.parametrize(("stated", "language"), [("hindi", "hindi"), ("<|en|>", "en"), (None, ""), (["de"], "")])
def test_a_fine_tune_may_state_its_language(tmp_path, stated, language):
    (write_whisper(tmp_path) / "generation_config.json").write_text(json.dumps({"language": stated}))
    assert read_speech(open_checkpoint(tmp_path)).language == language


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("preprocessor_config.json", {"hop_length": 80}),
        ("processor_config.json", {"feature_extractor": {"n_fft": 512}}),
    ],
)
def test_other_features_are_refused(tmp_path, file, settings):
    (write_whisper(tmp_path) / file).write_text(json.dumps(settings))
    with pytest.raises(ModelError, match=rf"{file}: Invalid .*(hop_length|n_fft)"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"architectures": ["WhisperForCausalLM"]}, {}, "has only Whisper's decoder"),
        ({"architectures": ["WhisperForAudioClassification"]}, {}, "has only Whisper's encoder"),
        ({"num_mel_bins": 201}, {}, "num_mel_bins"),
        ({}, {"lora": ("tuned=adapter",)}, "takes no adapter"),
        ({}, {"runtime": "llamacpp"}, "and the native runtime"),
    ],
)
def test_the_headers_give_the_loaders_refusal(tmp_path, changes, options, message):
    checkpoint = open_checkpoint(write_whisper(tmp_path, **changes))
    for attempt in (check_runnable, load_runtime):
        with pytest.raises(ModelError, match=message):
            attempt(checkpoint, EngineOptions(**options))


def test_a_vocabulary_without_room_for_the_timestamps_is_refused(tmp_path):
    path = write_whisper(tmp_path, vocab_size=300)
    assert "timestamps do not fit the vocabulary" in graph_refusal(path)
    with pytest.raises(ModelError, match="timestamps do not fit the vocabulary"):
        load(path)


def test_kv_memory_is_counted_in_whole_windows(tmp_path, caplog):
    path = write_whisper(tmp_path)
    assert graph_refusal(path) == ""
    footprint = estimate(open_checkpoint(path), EngineOptions())
    window = footprint.kv_bytes(footprint.context)
    runtime = load(path, kv_memory=3 * window - 1, context=4096, device="cpu")
    assert (runtime.capabilities.max_sequences, runtime.capabilities.context) == (2, footprint.context)
    assert runtime.cost(footprint.context) == window
    assert "context 4096 is not used" in caplog.text
    assert load(path, kv_memory=1 << 30, max_running=5, device="cpu").capabilities.memory == 5 * window
    with pytest.raises(ModelError, match="for one window of audio"):
        load(path, kv_memory=window - 1)
