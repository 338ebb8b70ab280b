from itertools import pairwise, repeat

import numpy as np
import pytest

from stoker.audio.windows import cut_windows, pause_near, sound_after

RATE = 16_000
LIMIT = 30 * RATE


def syllables(rng, seconds):
    """A tone that swells four times a second, and is never silent."""
    time = np.arange(int(seconds * RATE)) / RATE
    return (0.1 * np.sin(time * rng.uniform(3000, 9000)) * (1.2 - np.cos(8 * np.pi * time))).astype(np.float32)


def talk(rng, seconds):
    """Returns phrases with pauses and long gaps between them, and which samples belong to phrases."""
    parts = []
    while sum(map(len, parts)) < seconds * RATE:
        gap = rng.uniform(5, 40) if rng.random() < 0.05 else rng.uniform(0.3, 0.8)
        parts += [np.zeros(int(gap * RATE), np.float32), syllables(rng, rng.uniform(0.4, 3.5))]
    spoken = np.concatenate([np.full(len(part), index % 2 == 1) for index, part in enumerate(parts)])
    noise = rng.standard_normal(len(spoken), np.float32) * np.float32(rng.choice([0, 1e-4, 1e-2]))
    return (np.concatenate(parts) + noise) * np.float32(rng.choice([1, 0.01])), spoken


def spans(windows):
    return [(window.start, window.end, len(window.samples)) for window in windows]


@pytest.mark.parametrize("seed", range(6))
def test_windows_cover_all_speech_once_and_meet_in_pauses_whatever_the_chunks(seed):
    rng = np.random.default_rng(seed)
    samples, spoken = talk(rng, 100)
    windows = list(cut_windows([samples], LIMIT))
    assert (windows[0].start, windows[-1].end) == (0, len(samples))
    for before, after in pairwise(windows):
        assert before.end == after.start
        assert not spoken[after.start]
    for start, end, kept in windows:
        assert len(kept) <= end - start <= LIMIT
        np.testing.assert_array_equal(kept, samples[start : start + len(kept)])
        assert not spoken[start + len(kept) : end].any()

    places = np.sort([*rng.integers(0, len(samples), 50), LIMIT, LIMIT, LIMIT + 1])
    assert spans(cut_windows(np.split(samples, places), LIMIT)) == spans(windows)


def test_speech_without_pauses_is_cut_between_syllables_near_the_end():
    first, second = cut_windows([syllables(np.random.default_rng(0), 40)], LIMIT)
    assert 25 * RATE <= first.end == len(first.samples) < LIMIT
    assert abs((first.end / RATE + 0.125) % 0.25 - 0.125) <= 0.04
    assert len(second.samples) == 40 * RATE - first.end


def test_audio_that_fits_is_not_cut():
    assert spans(cut_windows([syllables(np.random.default_rng(0), 30)], LIMIT)) == [(0, LIMIT, LIMIT)]


@pytest.mark.parametrize("length", [1, 319, 321, 2000])
def test_a_few_samples_are_covered(length):
    assert spans(cut_windows([np.full(length, 0.5, np.float32)], LIMIT)) == [(0, length, 0)]


def test_steady_sounds_and_clicks_are_left_out_however_loud():
    time = np.arange(35 * RATE) / RATE
    noise = np.random.default_rng(0).standard_normal(len(time))
    steady = {
        "silence": 0 * time,
        "faint noise": 1e-4 * noise,
        "loud noise": 0.3 * noise,
        "brown noise": np.cumsum(noise) / 2000,
        "noise that is switched on": 0.3 * noise * (time > 12),
        "hum": 0.5 * np.sin(2 * np.pi * 50 * time),
        "whine": 0.5 * np.sin(2 * np.pi * 1234 * time) + 0.001 * noise,
        "buzz": time * 60 % 1,
        "clicks": noise * (time % 1 < 0.005),
    }
    for name, samples in steady.items():
        assert not any(len(window.samples) for window in cut_windows([samples.astype(np.float32)], LIMIT)), name


@pytest.mark.parametrize("hertz", [50, 440, 1000, 3000])
def test_speech_under_a_far_louder_tone_is_kept(hertz):
    samples = np.pad(syllables(np.random.default_rng(0), 2) / 10, 5 * RATE)
    samples += 0.5 * np.sin(2 * np.pi * hertz / RATE * np.arange(len(samples)))
    (window,) = (window for window in cut_windows([samples], LIMIT) if len(window.samples))
    assert 4 * RATE <= window.start <= 5 * RATE
    assert window.start + len(window.samples) >= 7 * RATE


@pytest.mark.parametrize("onset", [5, 27.9, 29.98, 30, 58.1])
def test_a_window_begins_shortly_before_the_first_sound(onset):
    samples = np.pad(syllables(np.random.default_rng(0), 2), (int(onset * RATE), 9 * RATE))
    (window,) = (window for window in cut_windows([samples], LIMIT) if len(window.samples))
    assert onset - 1.1 <= window.start / RATE <= onset
    assert onset + 2 <= (window.start + len(window.samples)) / RATE <= onset + 3.1


def test_little_more_than_a_window_is_read_ahead():
    second, read = syllables(np.random.default_rng(0), 1), []
    windows = cut_windows((read.append(None) or chunk for chunk in repeat(second)), LIMIT)
    for _ in range(3):
        assert next(windows).start + LIMIT + RATE >= len(read) * RATE


def test_the_sound_after_a_place_and_the_pause_near_it():
    phrase = syllables(np.random.default_rng(0), 1)
    samples = np.concatenate([phrase, np.zeros(RATE // 5, np.float32), phrase, np.zeros(2 * RATE, np.float32)])
    assert sound_after(samples, int(1.1 * RATE)) == pytest.approx(RATE, rel=0.05)
    assert sound_after(samples, 3 * RATE) == sound_after(samples, LIMIT) == 0
    assert RATE < pause_near(samples, int(0.9 * RATE)) < 1.2 * RATE
