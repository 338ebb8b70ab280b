import pytest

from stoker.engine.compat.session_table import SessionTable
from stoker.errors import RequestError
from stoker.protocol.request import SessionTurn
from tests.engine.driving import request, run_one
from tests.engine.fake_runtime import fake_engine


def turn(name, tokens, **fields):
    return request(name, tokens, 3, ignore_eos=True, session=SessionTurn(**{"id": "s", **fields}))


def test_a_turn_continues_an_earlier_one_from_its_end_or_an_offset():
    engine = fake_engine()
    first = [1, 2, 3, *run_one(engine, turn("a", [1, 2, 3])).tokens]
    for name, offset, new in [("b", None, [4]), ("c", 0, []), ("d", 4, [5])]:
        expanded = request("plain", first[: offset or None] + new, 3, ignore_eos=True)
        assert run_one(engine, turn(name, new, rid="a", offset=offset)) == run_one(fake_engine(), expanded)
    for fields in ({"offset": 7}, {"offset": -1}, {"id": "other"}):
        assert run_one(engine, turn("e", [1], rid="a", **fields)).finish["param"] == "session_params"


@pytest.mark.parametrize(("rid", "remaining"), [("a", "ade"), ("b", "abde"), (None, "e")])
def test_replace_discards_the_descendants_of_a_turn(rid, remaining):
    engine = fake_engine()
    for name, parent in [("a", None), ("b", "a"), ("c", "b"), ("d", None)]:
        run_one(engine, turn(name, [1], rid=parent))
    run_one(engine, turn("e", [1], rid=rid, replace=True))
    assert "".join(name for name in "abcde" if run_one(engine, turn(f"{name}2", [1], rid=name)).tokens) == remaining


def test_the_table_evicts_the_least_recently_used_turn():
    table = SessionTable(max_tokens=3000)
    for name, parent in [("a", None), ("b", None), ("c", "a")]:
        table.open(turn(name, [], rid=parent))
        table.close(name, [7] * 1000)
    assert len(table.expand(turn("d", [1], rid="a")).prompt_ids) == 1001
    with pytest.raises(RequestError, match="expired"):
        table.expand(turn("d", [1], rid="b"))


def test_a_stream_interval_groups_tokens_into_outputs():
    engine = fake_engine()
    engine.add(request("a", [1], 7, ignore_eos=True, stream_interval=3))
    assert [len(output.token_ids) for _ in range(7) for output in engine.step()] == [3, 3, 1]
