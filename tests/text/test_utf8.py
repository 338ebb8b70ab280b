import random

import pytest

from stoker.text.utf8 import Utf8Stream


def decode(chunks):
    stream = Utf8Stream()
    return [stream.feed(chunk) for chunk in chunks] + [stream.feed(b"", final=True)]


@pytest.mark.parametrize(
    ("chunks", "pieces"),
    [
        ([b"\xf0\x9f", b"\xa6", b"\x89"], ["", "", "🦉", ""]),
        ([b"ok", b"\xff", b"!"], ["ok", "\ufffd", "!", ""]),
        ([b"\xe2\x82"], ["", "\ufffd"]),
    ],
)
def test_characters_come_out_whole_and_bad_bytes_are_replaced(chunks, pieces):
    assert decode(chunks) == pieces


def test_pieces_join_to_the_one_shot_decode():
    rng = random.Random(0)
    alphabet = "a🦉é€".encode() + b"\xff\xed\xa0\xc0"
    for _ in range(2000):
        chunks = [bytes(rng.choices(alphabet, k=rng.randrange(4))) for _ in range(6)]
        assert "".join(decode(chunks)) == b"".join(chunks).decode(errors="replace")


def test_offsets_name_the_character_in_which_bytes_begin():
    stream, offsets = Utf8Stream(), []
    for chunk in [b"a\xf0\x9f", b"\xa6", b"\x89", b"\xe2", b"b"]:
        offsets.append(stream.offset_of(chunk))
        stream.feed(chunk)
    assert offsets == [0, 1, 1, 2, 3]
