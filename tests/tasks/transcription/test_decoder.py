"""What the decoder makes of answers that the real model gives too rarely to rely on."""

import math
import re

import numpy as np
import pytest

from stoker.audio.windows import Window
from stoker.models.reader import open_checkpoint
from stoker.models.speech import read_speech
from stoker.models.tokenizers.loading import folder_tokenizer
from stoker.protocol.output import EngineOutput, TokenScore
from stoker.protocol.request import GenerationRequest
from stoker.tasks.transcription.decoder import WindowDecoder
from stoker.tasks.transcription.prompts import Prompts
from tests.audio.test_windows import RATE, syllables

SENTENCE = " Please open the window and close the door, because it is warm."
REPEATED = " I will not be late again." * 10


@pytest.fixture(scope="module")
def transcribe(speech_model_path):
    """Answers the requests for 10 s of sound in turn. An answer is a text with <seconds>, and its tokens' logprob."""
    speech, tokenizer = read_speech(open_checkpoint(speech_model_path)), folder_tokenizer(speech_model_path)
    shared = GenerationRequest(rid="", prompt_ids=[], sampler={"temperature": 0.0}, seed=0)
    decoder = WindowDecoder(speech, tokenizer, Prompts("whisper", speech, tokenizer, {}), shared)

    def output(text, logprob, no_speech_prob):
        ids = []
        for index, piece in enumerate(re.split("[<>]", text)):
            ids += [speech.first_timestamp + round(50 * float(piece))] if index % 2 else tokenizer.encode_marked(piece)
        ids.append(speech.end)
        return EngineOutput(
            rid="",
            token_ids=ids,
            scores=[TokenScore(token, logprob, None, None) for token in ids],
            token_ids_logprobs=np.float32([[math.log(no_speech_prob)]]),
            finish_reason="stop",
        )

    def transcribe(answers, no_speech_prob):
        steps = decoder.transcribe(Window(0, 10 * RATE, syllables(np.random.default_rng(0), 10)), "en")
        next(steps)
        *earlier, last = (output(*answer, no_speech_prob) for answer in answers)
        for answer in earlier:
            steps.send(answer)
        with pytest.raises(StopIteration) as finished:
            steps.send(last)
        segments, doubts = finished.value.value
        return "".join(segment.text for segment in segments), [doubt.reason for doubt in doubts]

    return transcribe


def test_a_lone_phrase_is_dropped_without_a_warning_only_if_speech_is_unlikely(transcribe):
    answers = [("<0> Thank you.<10>", -0.9)]
    assert transcribe(answers, 0.7) == ("", [])
    assert transcribe(answers, 0.5) == ("", ["the model could not tell speech from noise"])
    assert transcribe(answers, 0.1) == (" Thank you.", [])


def test_the_first_attempt_without_repetition_is_kept(transcribe):
    answers = [(f"<0>{REPEATED}<10>", -0.1)] * 2 + [(f"<0>{SENTENCE}<10>", -0.9)]
    assert transcribe(answers, 0.1) == (SENTENCE, [])


def test_a_sampled_attempt_cannot_drop_a_window_without_a_warning(transcribe):
    answers = [(f"<0>{REPEATED}<10>", -0.1), (f"<0>{SENTENCE}<10>", -1.5)]
    assert transcribe(answers, 0.7) == ("", ["the model could not tell speech from noise"])


def test_a_speakers_repetition_is_preferred_to_unlikely_text_and_to_none(transcribe):
    answers = [(f"<0>{REPEATED}<10>", -0.1)] * 4 + [(f"<0>{SENTENCE}<10>", -1.7), ("<0> Late<10>", -2)]
    assert transcribe(answers, 0.3) == (REPEATED, ["the model repeated itself"])


@pytest.mark.parametrize("end", [0.02, 0.5, 2])
def test_the_sound_after_a_first_word_is_transcribed_too(transcribe, end):
    assert transcribe([(f"<0> Hi.<{end}>", -0.3), (f"<0>{SENTENCE}<9.5>", -0.3)], 0.01) == (f" Hi.{SENTENCE}", [])
