"""A speech model's windows share the engine's one loop, and their bits depend only on their own samples."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from stoker.engine.engine import Engine
from stoker.protocol.request import Grammar, LogprobParams
from stoker.runtimes.native.speech import SpeechRuntime
from stoker.wire.requests import from_message, to_message
from tests.checkpoints import write_tiny
from tests.engine.driving import examples, request, resumed, run, run_one
from tests.runtimes.forward import load
from tests.runtimes.native.families import whisper
from tests.runtimes.native.families.whisper import AUDIO_POSITIONS, END, NO_TIMESTAMPS, PROMPT, sound


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return whisper.write_whisper(tmp_path_factory.mktemp("whisper"))


def engine_for(path, step_tokens=256, step_seconds=None, **options):
    runtime = load(path, device="cpu", **{"threads": 1} | options)
    return Engine(runtime, frozenset([END]), step_tokens=step_tokens, step_seconds=step_seconds)


def window(rid, samples, max_tokens=20, prompt=PROMPT, **fields):
    return request(rid, [0] * AUDIO_POSITIONS + prompt, max_tokens, audio=samples, **fields)


@examples(6)
@given(
    sounds=st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 30_001, 86_400])), min_size=2, max_size=5),
    arrivals=st.lists(st.integers(0, 9), min_size=5, max_size=5),
    kv_bits=st.sampled_from([8, 16]),
    setting=st.fixed_dictionaries(
        {
            "threads": st.integers(1, 3),
            "step_tokens": st.integers(7, 400),
            "step_seconds": st.sampled_from([None, 1e-4]),
            "max_running": st.sampled_from([1, 2, 8]),
        }
    ),
)
def test_batching_chunking_caching_threads_and_resuming(path, sounds, arrivals, kv_bits, setting):
    requests = [
        window(f"r{i}", sound(*one), seed=i, temperature=i % 2, priority=("agent", "interactive")[i % 3 == 2])
        for i, one in enumerate(sounds)
    ]
    alone = {one.rid: run_one(engine_for(path, kv_bits=kv_bits), one) for one in requests}
    engine = engine_for(path, kv_bits=kv_bits, **setting)
    assert run(engine, requests, arrivals[: len(requests)]) == alone
    for one in requests:
        whole = alone[one.rid]
        cut = len(whole.tokens) // 2
        assert run_one(engine, resumed(one, whole.tokens[:cut])).scores == whole.scores[cut:]


def test_the_encoder_keeps_to_the_budget_and_stalls_no_stream(path):
    engine = engine_for(path, step_tokens=32)
    engine.add(window("stream", sound(), 60, ignore_eos=True))
    while not any(output.token_ids for output in engine.step()):
        pass
    engine.add(window("a", sound(1)))
    engine.add(window("b", sound(2)))
    encoded = []
    for _ in range(30):
        assert [len(output.token_ids) for output in engine.step() if output.rid == "stream"] == [1]
        if scheduled := engine.scheduler.scheduled_encoder:
            encoded.append((scheduled.sequence.rid, scheduled.tokens))
    assert encoded == [("a", 32)] * 9 + [("b", 32)] * 9


def test_equal_samples_are_encoded_once_and_other_samples_share_nothing(path, passes):
    engine = engine_for(path, step_tokens=100)
    changed = sound()[:-1]
    run(engine, [window("a", sound()), window("b", sound(), seed=2)])
    assert run_one(engine, window("c", sound(), prompt=PROMPT[:1])).cached == AUDIO_POSITIONS
    assert run_one(engine, window("d", changed)).cached == 0
    assert passes == [len(sound()), len(changed)]


@pytest.fixture
def passes(monkeypatch):
    """Lists the number of samples for each pass of the encoder."""
    started, start = [], SpeechRuntime.start_encoder
    monkeypatch.setattr(SpeechRuntime, "start_encoder", lambda *given: started.append(len(given[1])) or start(*given))
    return started


def test_a_queue_of_windows_does_not_evict_one_between_its_language_and_its_text(path, passes):
    engine, sounds = engine_for(path, step_tokens=32, max_running=3), [sound(0, 1000 + i) for i in range(8)]
    for index, samples in enumerate(sounds):
        engine.add(window(f"language {index}", samples, 1, PROMPT[:1]))
    while not engine.idle:
        for output in engine.step():
            if output.finish_reason and output.rid.startswith("language"):
                engine.add(window(f"text {output.rid[-1]}", sounds[int(output.rid[-1])], 8))
    assert passes == list(map(len, sounds))


def test_a_window_keeps_its_encoder_pass_when_it_takes_blocks_from_the_cache(path, passes):
    engine = engine_for(path, step_tokens=100)
    # The second overtakes the first, and is aborted once it has stored a part of the audio positions.
    requests = [window("first", sound(), priority="background"), window("second", sound(), priority="interactive")]
    outcome = run(engine, requests, [0, 1], aborts=[(5, "second")])["first"]
    assert 0 < outcome.cached < AUDIO_POSITIONS
    assert len(passes) == 2
    assert outcome == run_one(engine_for(path), requests[0])


def test_a_partly_evicted_window_and_an_aborted_one_leave_the_bits_unchanged(path):
    engine, one = engine_for(path, step_tokens=100), window("a", sound())
    expected = run_one(engine, one)
    for _ in range(4):
        engine.scheduler.cache.evict()
    again = run(engine, [window("aborted", sound(1)), one], aborts=[(1, "aborted")])["a"]
    assert again == expected
    assert 0 < again.cached < AUDIO_POSITIONS


def test_text_stands_between_timestamps_that_never_go_back(path):
    requests = [window(f"r{seed}", sound(), 60, seed=seed, temperature=3) for seed in range(20)]
    segments = 0
    for outcome in run(engine_for(path), requests).values():
        tokens = [token for token in outcome.tokens if token != END]
        assert not any(END < token <= NO_TIMESTAMPS for token in tokens)
        assert NO_TIMESTAMPS < tokens[0] <= NO_TIMESTAMPS + 51
        runs = [list(run) for _, run in itertools.groupby(tokens, NO_TIMESTAMPS.__lt__)]
        times = runs[::2]
        assert len(times[0]) == 1
        assert all(len(pair) == 2 for pair in times[1:-1])
        assert all(earlier[-1] < later[0] <= later[-1] for earlier, later in itertools.pairwise(times))
        segments += len(times) - 1
    assert segments > 20


def test_a_prompt_can_turn_timestamps_off(path):
    one = window("a", sound(), 50, [*PROMPT, NO_TIMESTAMPS], temperature=3)
    assert max(run_one(engine_for(path), one).tokens) <= END


def test_fixed_ids_are_scored_before_the_rules_apply(path):
    engine = engine_for(path)
    engine.add(window("a", sound(), 1, PROMPT[:1], logprobs=LogprobParams(0, AUDIO_POSITIONS, [NO_TIMESTAMPS - 1])))
    while not (outputs := engine.step()):
        pass
    (logits,) = whisper.logits_after(engine.scheduler.runtime, sound(), PROMPT[:1])
    expected = logits[NO_TIMESTAMPS - 1] - np.logaddexp.reduce(logits)
    assert outputs[0].token_ids_logprobs[0, 0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"audio": None}, "a request needs audio"),
        ({"audio": sound(0, 86_401)}, "1 to 86400 samples"),
        ({"audio": sound()[:0]}, "1 to 86400 samples"),
        ({"audio": sound().reshape(2, -1)}, "of one channel"),
        ({"audio": np.float32([0, np.nan])}, "finite"),
        ({"prompt_ids": [0] * AUDIO_POSITIONS}, "288 placeholders"),
        ({"logprobs": LogprobParams(0, 5)}, "after the audio"),
        ({"grammar": Grammar("regex", "a")}, "not supported for a speech model"),
    ],
)
def test_a_request_that_does_not_fit_is_refused(path, changes, message):
    (output,) = engine_for(path).add(structs.replace(window("a", sound()), **changes))
    assert message in output.failure.message


def test_a_text_model_refuses_audio(tmp_path):
    (output,) = engine_for(write_tiny(tmp_path)).add(request("a", [1], audio=sound()))
    assert output.failure.message == "This model takes no audio"


def test_the_wire_carries_the_samples_unchanged():
    one = resumed(window("a", sound()), [100, 5])
    received = from_message(to_message(one))
    assert (received.prompt_ids, received.output_ids, received.images) == (one.prompt_ids, [100, 5], [])
    np.testing.assert_array_equal(received.audio, one.audio, strict=True)
