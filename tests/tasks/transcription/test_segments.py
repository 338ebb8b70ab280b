import random
from itertools import pairwise

from stoker.models.speech import Speech
from stoker.tasks.transcription.segments import split_at_timestamps

SPEECH = Speech(480_000, 1504, 448, True, end=50257, start=50258, no_timestamps=50363, max_initial_timestamp=50)


def at(seconds):
    return SPEECH.first_timestamp + round(seconds * 50)


def split(*tokens):
    parts = split_at_timestamps(tokens, SPEECH, 160_000)
    return [(start / 16_000, end / 16_000, ids, closed) for start, end, ids, closed in parts]


def test_each_way_in_which_the_model_ends():
    first = (0.5, 2, [1, 2], True)
    assert split(at(0.5), 1, 2, at(2), at(3), 3, at(4)) == [first, (3, 4, [3], True)]
    assert split(at(0.5), 1, 2, at(2), at(3)) == [first]
    assert split(at(0.5), 1, 2, at(2), at(3), 3) == [first, (3, 10, [3], False)]
    assert split(at(0), 1, at(29)) == [(0, 10, [1], True)]
    assert split(at(0)) == split() == []


def test_any_tokens_keep_all_their_text_and_give_ordered_times_within_the_window():
    rng = random.Random(0)
    for _ in range(500):
        kinds = [range(SPEECH.end), SPEECH.timestamps, range(SPEECH.end, SPEECH.first_timestamp)]
        tokens = [rng.choice(kind) for kind in rng.choices(kinds, [5, 4, 1], k=rng.randrange(20))]
        length = rng.randint(1, SPEECH.window_samples)
        parts = split_at_timestamps(tokens, SPEECH, length)
        assert [token for part in parts for token in part.token_ids] == [one for one in tokens if one < SPEECH.end]
        times = [0, *(time for part in parts for time in (part.start, part.end)), length]
        assert all(earlier <= later for earlier, later in pairwise(times))
        assert all(part.closed for part in parts[:-1])
