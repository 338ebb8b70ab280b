"""The parts of the speech benchmarks that need no peer."""

import sys

import numpy as np
import pytest

from tests.extras import need
from tests.speech import speak

need("av", "audio")

from benchmarks.speech import memory  # noqa: E402
from benchmarks.speech.recordings import RATE, SNR_DB, read_wav, resampled, with_noise, write_wav  # noqa: E402


def tone(rate):
    return np.sin(2 * np.pi * 440 * np.arange(5 * rate) / rate)


def test_resampling_keeps_the_length_and_the_pitch():
    assert resampled(tone(22_050), 22_050)[100:-100] == pytest.approx(tone(RATE)[100:-100], abs=0.01)


def test_a_noisy_file_has_the_stated_ratio_of_signal_to_noise(tmp_path):
    clean = tone(RATE)
    write_wav(tmp_path / "noisy.wav", with_noise(clean))
    noisy = read_wav(tmp_path / "noisy.wav")
    signal = clean * (noisy @ clean) / (clean @ clean)
    assert 10 * np.log10(signal.var() / (noisy - signal).var()) == pytest.approx(SNR_DB, abs=0.2)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_memory_benchmark_finds_the_weights_in_the_engine(tmp_path, speech_model_path):
    write_wav(tmp_path / "speech.wav", speak("Good morning."))
    weights, frontend, engine = memory.measure(str(speech_model_path), tmp_path / "speech.wav")
    assert 39e6 < weights < engine  # The model has 39 million parameters.
    assert frontend > 0
