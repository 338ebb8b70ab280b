"""Has Piper and espeak-ng read `prose.txt`, and writes each reading as a WAV file, clean and with noise.

This uses none of Stoker's audio code, so that a fault there cannot reach the peers' input too.
"""

import hashlib
import io
import subprocess
import wave
from functools import cache
from pathlib import Path

import av
import numpy as np

from stoker.home import cache_folder

TEXT = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
PARAGRAPHS = [" ".join(paragraph.split()) for paragraph in TEXT.split("\n\n")]
PIPER_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 16_000
PAUSE_SECONDS = 0.25  # Piper leaves the pause after a sentence to its caller.
SNR_DB = 10


def resampled(samples, rate):
    frame = av.AudioFrame.from_ndarray(np.float32([samples]), format="flt", layout="mono")
    frame.sample_rate, resampler = rate, av.AudioResampler("flt", "mono", RATE)
    return np.concatenate([part.to_ndarray()[0] for part in resampler.resample(frame) + resampler.resample(None)])


def decoded(wav):
    with wave.open(io.BytesIO(wav)) as stream:
        return resampled(np.frombuffer(stream.readframes(stream.getnframes()), "<i2") / 2**15, stream.getframerate())


def read_wav(file):
    return decoded(file.read_bytes())


def write_wav(file, samples):
    data = np.round(samples / np.abs(samples).max() * 30_000).astype("<i2")
    with file.open("wb") as raw, wave.open(raw, "wb") as stream:
        stream.setparams((1, 2, RATE, 0, "NONE", ""))
        stream.writeframes(data)


@cache
def _piper_voice():
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_seed(0)  # The voice draws noise inside its graph.
    repository, file = PIPER_VOICE
    return PiperVoice.load(hf_hub_download(repository, file), hf_hub_download(repository, f"{file}.json"))


def piper(text):
    pause = np.zeros(round(PAUSE_SECONDS * RATE), np.float32)
    sentences = (resampled(one.audio_float_array, one.sample_rate) for one in _piper_voice().synthesize(text))
    return np.concatenate([part for sentence in sentences for part in (sentence, pause)])


def espeak(text):
    spoken = subprocess.run(["espeak-ng", "-v", "en-us", "--stdout", text], capture_output=True, check=True)
    return decoded(spoken.stdout)


VOICES = {"piper": piper, "espeak-ng": espeak}


def with_noise(samples):
    """Adds white noise, whose power is `SNR_DB` below the mean power of the whole recording."""
    return samples + np.random.default_rng(0).normal(0, samples.std() * 10 ** (-SNR_DB / 20), len(samples))


def folder():
    """Returns the folder that keeps the recordings, until the text or this file changes."""
    digest = hashlib.sha256(TEXT.encode() + Path(__file__).read_bytes()).hexdigest()[:16]
    path = cache_folder("benchmarks") / f"speech-{digest}"
    path.mkdir(parents=True, exist_ok=True)
    return path


def recordings(voice):
    """Returns the clean file and the noisy one."""
    clean, noisy = folder() / f"{voice}.wav", folder() / f"{voice}-noisy.wav"
    if not noisy.exists():
        samples = np.concatenate([VOICES[voice](paragraph) for paragraph in PARAGRAPHS])
        write_wav(clean, samples)
        write_wav(noisy, with_noise(samples))
    return clean, noisy
