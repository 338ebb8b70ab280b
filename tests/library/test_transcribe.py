import asyncio
import io
import os
import re
import signal
import threading
from difflib import SequenceMatcher
from itertools import groupby, pairwise

import numpy as np
import pytest

import stoker
from stoker.tasks.transcription import task
from tests.speech import RATE, encoded, speak

SENTENCE = "Please open the window and close the door."
GERMAN = "Guten Morgen. Ich habe eine Frage."
STORY = (
    "My sister works in a small office near the station and every morning she takes the first train into the city "
    "where she drinks a cup of coffee and talks to her friends about the people they met at the party last week and "
    "after that she turns on her computer and starts to write a long letter to the teacher of her children who would "
    "like to take the whole class to the country in September to look at the animals on a farm but the school does "
    "not have enough money for the trip so the parents will have to help and my sister thinks that they could sell "
    "tickets for a concert in the park at the end of the summer because many people in the street like to listen to "
    "music and some of them can play the piano so she hopes to get an answer to her question before Friday"
)


@pytest.fixture(scope="module")
def model(speech_model_path):
    with stoker.load(speech_model_path, max_running=3) as model:
        yield model


@pytest.fixture(scope="module")
def story():
    """About 45 s, without the pauses of sentences."""
    return speak(STORY)


@pytest.fixture(scope="module")
def transcript(model, story):
    return model.transcribe(story).result()


def words(text):
    return re.findall(r"\w+", text.lower())


def assert_whole(reply):
    """The model mishears some words. Where two windows meet, it must have as many as were spoken."""
    heard, seams = [], []
    for _, segments in groupby(reply.segments, lambda segment: segment.window_start):
        seams.append(len(heard))
        heard += words("".join(segment.text for segment in segments))
    matcher = SequenceMatcher(None, words(STORY), heard, autojunk=False)
    assert matcher.ratio() > 0.8
    for _, first, stop, heard_first, heard_stop in matcher.get_opcodes():
        at_seam = any(heard_first <= seam <= heard_stop for seam in seams)
        assert abs((stop - first) - (heard_stop - heard_first)) <= (0 if at_seam else 2), reply.text
    assert reply.warnings == []


def encoder_passes(reply):
    return (reply.usage.prompt_tokens - reply.usage.cached_tokens) // 1500


def silence(seconds):
    return np.zeros(seconds * RATE, np.float32)


def noise(seconds):
    return np.random.default_rng(0).standard_normal(seconds * RATE, np.float32)


def test_a_sentence_in_every_form_gives_the_same_reply(model, tmp_path):
    samples = speak(SENTENCE)
    reply = model.transcribe(samples).result()
    assert (reply.text, reply.finish_reason, reply.warnings) == (SENTENCE, "stop", [])
    assert (reply.audio.language, reply.audio.duration) == ("en", len(samples) / RATE)
    assert reply.system_fingerprint
    assert stoker.Reply.from_json(reply.to_json()) == reply
    data = encoded(samples, file=(path := tmp_path / "a.wav"))
    for audio in (samples.astype(np.float64), path, np.str_(path), data, io.BytesIO(data)):
        assert model.transcribe(audio).result().segments == reply.segments


def test_no_word_is_lost_or_doubled_where_windows_meet(transcript, story):
    assert_whole(transcript)
    assert encoder_passes(transcript) == len({segment.window_start for segment in transcript.segments}) == 2
    times = [0, *(time for one in transcript.segments for time in (one.start, one.end)), len(story) / RATE]
    assert all(earlier <= later for earlier, later in pairwise(times))


@pytest.mark.parametrize("seconds", [28.5, 29])
def test_a_last_segment_that_the_model_leaves_out_takes_no_second_pass_of_the_encoder(model, seconds):
    samples = speak(re.sub(" (and|but|so) ", lambda match: f". {match[1].title()} ", STORY))[: int(seconds * RATE)]
    reply = model.transcribe(samples, language="en").result()
    assert reply.segments[-1].text.startswith(" But the school does not have enough money for")
    assert (encoder_passes(reply), reply.usage.prompt_tokens // 1500) == (1, 2)


def test_what_the_token_limit_cuts_off_is_transcribed_too(model, story, monkeypatch):
    monkeypatch.setattr(model._pipeline, "speech", model._pipeline.speech._replace(text_positions=90))
    reply = model.transcribe(story, language="en").result()
    assert_whole(reply)
    assert len({segment.window_start for segment in reply.segments}) > 2


def test_streams_add_up_to_the_reply_in_any_batch(model, story, transcript):
    async def read():
        completion = model.transcribe(story, cache_salt="streams")
        return completion, [segment async for segment in completion.segments()], await completion

    completion, segments, reply = asyncio.run(read())
    assert segments == reply.segments == transcript.segments
    assert "".join(completion.strings()) == reply.text == "".join(segment.text for segment in segments).lstrip()
    processed = [frame.audio.processed for frame in completion.frames()]
    assert processed == sorted(processed)
    assert (processed[0], processed[-1]) == (0, len(story) / RATE)


def test_silence_gives_no_text_and_no_language(model):
    reply = model.transcribe(np.concatenate([silence(40), 0.3 * noise(40)])).result()
    assert (reply.text, reply.segments, reply.usage.prompt_tokens) == ("", [], 0)
    assert (reply.audio.language, reply.audio.duration) == (None, 80)


def test_noise_that_swells_gives_no_text_and_does_not_decide_the_language(model):
    waves = 0.1 * noise(20) * (1.1 + np.sin(np.arange(20 * RATE) / RATE * 2))
    reply = model.transcribe(np.concatenate([waves, silence(15), speak(GERMAN, "de")])).result()
    assert (words(reply.text)[:2], reply.audio.language) == (["guten", "morgen"], "de")
    assert encoder_passes(reply) == 2


def test_quiet_speech_around_a_long_gap_has_its_times(model):
    quiet = speak(SENTENCE) / 100
    first, second = model.transcribe(np.concatenate([silence(10), quiet, silence(70), quiet])).result().segments
    assert words(first.text) == words(second.text) == words(SENTENCE)
    assert (first.start, second.start) == pytest.approx((10, 80 + len(quiet) / RATE), abs=1)


def test_speech_under_a_louder_tone_is_transcribed(model):
    samples = speak(SENTENCE)
    tone = 0.5 * np.sin(2 * np.pi * 1000 / RATE * np.arange(len(samples)))
    assert words(model.transcribe(samples / 2 + tone, language="en").result().text)[:4] == words(SENTENCE)[:4]


def test_a_lone_word_is_kept(model):
    assert words(model.transcribe(np.pad(speak("Stop."), 3 * RATE), language="en").result().text) == ["stop"]


def test_translation_and_a_given_language(model):
    reply = model.transcribe(speak(GERMAN, "de"), translate=True).result()
    assert (words(reply.text)[:2], reply.audio.language) == (["good", "morning"], "de")
    text = model.transcribe(speak("Сегодня хорошая погода.", "ru"), language="ru").result().text
    assert "погода" in text
    assert "\ufffd" not in text


def test_a_prompt_sets_the_style(model):
    reply = model.transcribe(speak(SENTENCE), prompt="well it was cold and it rained all week " * 30).result()
    assert reply.text.startswith("please open the window")
    assert [(warning.code, warning.param) for warning in reply.warnings] == [("truncated_input", "prompt")]


def test_a_window_that_fails_at_every_temperature_warns_and_repeats_without_a_seed(model):
    samples = speak("Bonjour, je suis très content.", "fr")
    first, second = (model.transcribe(samples, translate=True).result() for _ in range(2))
    assert (first.segments, first.usage.completion_tokens) == (second.segments, second.usage.completion_tokens)
    assert [warning.code for warning in first.warnings] == ["unreliable_transcript"]
    assert (encoder_passes(first), first.usage.prompt_tokens // 1500) == (1, 7)


@pytest.mark.slow
def test_a_speakers_repetition_is_tried_at_every_temperature_and_kept_with_a_warning(model):
    reply = model.transcribe(speak("Thank you very much. " * 8), language="en").result()
    assert reply.usage.prompt_tokens // 1500 == 6
    assert reply.text.count("Thank you very much.") in range(8, 13)  # The model cannot count them.
    assert ["repeated itself" in warning.message for warning in reply.warnings] == [True]


def test_the_reported_seed_repeats_a_sampled_reply(model):
    first, other = (model.transcribe(speak(SENTENCE), temperature=0.7).result() for _ in range(2))
    assert first.seed != other.seed
    assert model.transcribe(speak(SENTENCE), temperature=0.7, seed=first.seed).result().segments == first.segments


@pytest.fixture
def endless(story, monkeypatch):
    """Makes the next transcription's audio endless. The event is set when that is closed."""
    closed, open_audio = threading.Event(), task.open_audio

    class Endless:
        duration, close = None, closed.set

        def __iter__(self):
            monkeypatch.setattr(task, "open_audio", open_audio)
            while True:
                yield story

    monkeypatch.setattr(task, "open_audio", lambda _: Endless())
    return closed


@pytest.mark.slow
def test_an_endless_transcription_leaves_room_for_another_and_stops_when_cancelled(model, endless):
    with model.transcribe(None, language="en") as completion:
        first = next(completion.segments())
        assert model.transcribe(speak(SENTENCE)).result().text == SENTENCE
    reply = completion.result()
    assert (reply.finish_reason, reply.segments[0], endless.is_set()) == ("aborted", first, True)


def test_dropping_the_completion_stops_the_work(model, endless):
    next(model.transcribe(None).frames())
    assert endless.wait(60)


def test_an_engine_crash_changes_nothing(model, story, transcript):
    completion = model.transcribe(story, cache_salt="crash")
    next(completion.frames())
    restarts = model._pipeline.engine.restarts
    os.kill(model._pipeline.engine.pids[0], signal.SIGKILL)
    assert completion.result().segments == transcript.segments
    assert model._pipeline.engine.restarts == restarts + 1


@pytest.mark.slow
def test_a_full_queue_refuses_a_new_transcription_but_not_one_under_way(model, story, transcript, monkeypatch):
    completion = model.transcribe(story)
    next(completion.frames())
    monkeypatch.setattr(model._pipeline.engine._tracker, "limit", 0)
    with pytest.raises(stoker.EngineError, match="too many requests"):
        model.transcribe(story)
    assert completion.result().segments == transcript.segments


@pytest.mark.parametrize(
    ("audio", "options", "param", "message"),
    [
        (np.zeros((2, 100), np.float32), {}, "audio", "one dimension"),
        ([0.0, 0.1], {}, "audio", "or an array of 16 kHz samples, not list"),
        (np.zeros(0, np.float32), {}, "audio", "no samples"),
        (np.zeros(100, np.int16), {}, "audio", "not int16"),
        (np.float32([0, -20_000]), {}, "audio", "reaches 20000"),
        (np.float32([0, np.nan]), {}, "audio", "reaches nan"),
        (silence(1), {"temperature": 1.5}, "temperature", "<= 1"),
        (silence(1), {"langauge": "en"}, "langauge", "did you mean language"),
        (silence(1), {"priority": "now"}, "priority", "one of"),
    ],
)
def test_bad_arguments_are_refused_at_once(model, audio, options, param, message):
    with pytest.raises(stoker.RequestError, match=message) as refusal:
        model.transcribe(audio, **options)
    assert refusal.value.param == param


def test_a_model_of_the_wrong_kind_is_refused(model, tiny_model):
    calls = [
        lambda: model.chat("Hi"),
        lambda: model.complete("Hi"),
        lambda: model.embed("Hi"),
        lambda: model.score("Hi", ["!"]),
        lambda: model.session().chat("Hi"),
    ]
    for call in calls:
        with pytest.raises(stoker.RequestError, match="is a speech-to-text model, and this request needs"):
            call()
    with pytest.raises(stoker.RequestError, match="this request needs a speech-to-text model"):
        tiny_model.transcribe(silence(1))
