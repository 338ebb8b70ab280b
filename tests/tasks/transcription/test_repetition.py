import random
import zlib

import pytest

from stoker.tasks.transcription.repetition import compression_ratio

ENGLISH = (
    "The museum opens late on Thursdays, and a guide leads visitors through the rooms of old maps. Most of them were "
    "drawn by sailors who never saw the coasts again. One shows an island that does not exist, with a harbour, two "
    "rivers and a town. It stayed on the charts for ninety years, because nobody wished to be the first to remove it."
)
RUSSIAN = "Музей открыт допоздна, и гид ведёт гостей по залам старых карт. Почти все они нарисованы моряками."


@pytest.mark.parametrize("text", [ENGLISH, RUSSIAN], ids=["english", "russian"])
def test_the_estimate_is_near_zlibs_ratio(text):
    rng = random.Random(0)
    for _ in range(40):
        start = text[: rng.randint(60, len(text))]
        data = (start + start[-rng.randint(3, 60) :] * rng.choice([0, 1, 2, 4, 8])).encode()
        assert compression_ratio(data.decode()) == pytest.approx(len(data) / len(zlib.compress(data)), rel=0.12)


def test_the_estimate_is_fixed():
    assert [compression_ratio(text) for text in ("", ENGLISH, "Thank you. " * 20)] == [0, 334 / 221, 220 / 21]
