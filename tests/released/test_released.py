"""Programs that were written against a release keep working. `scripts/record_release.py` writes the records."""

import json

import pytest

from stoker import wire
from tests.extras import need
from tests.released import interface, messages, replies


@pytest.mark.parametrize("part", interface.PARTS)
def test_nothing_that_was_released_has_disappeared(part):
    if part == "adapter":
        need("pydantic_ai", "pydantic-ai")
    recorded = {line for line in interface.RECORDED.read_text().splitlines() if line.startswith(f"{part}: ")}
    assert recorded
    assert sorted(recorded - interface.describe(part)) == []


@pytest.mark.parametrize("case", replies.CASES)
def test_seeded_replies_keep_their_bits(case, tmp_path, home):
    assert replies.CASES[case](tmp_path) == json.loads(replies.RECORDED.read_text())[case]


def test_wire_messages_keep_their_bytes():
    recorded = json.loads(messages.RECORDED.read_text())
    assert messages.encode_all() == recorded
    for name, message in messages.INPUTS.items():
        assert wire.decode_input([bytes.fromhex(frame) for frame in recorded[name]]) == message
    for name, message in messages.OUTPUTS.items():
        assert wire.decode_output(bytes.fromhex(recorded[name][0])) == message
