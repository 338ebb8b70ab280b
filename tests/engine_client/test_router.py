"""Which engine gets a request."""

from collections import Counter
from types import SimpleNamespace

from stoker.engine_client.registry import EngineHandle
from stoker.engine_client.router import Router, prefix_keys
from stoker.protocol.engine import EngineSpec
from tests.engine.driving import request
from tests.engine_client.frontends import prompt


class Fleet:
    """Requests stay on their engine until the test clears `loads`."""

    def __init__(self, size, **spec):
        self.engines = [EngineHandle(SimpleNamespace(rank=rank), EngineSpec(**spec)) for rank in range(size)]
        self.router, self.loads = Router(), Counter()

    def send(self, tokens, *, sibling=False, **fields):
        keys = prefix_keys(request("a", tokens, **fields))
        engine = self.router.choose(self.engines, keys, self.loads, sibling=sibling)
        self.router.remember(engine, keys)
        self.loads[engine] += 1
        return engine.rank


def test_conversations_spread_out_and_then_stay():
    fleet, homes = Fleet(3), []
    for turn in range(1, 5):
        order = range(6) if turn % 2 else reversed(range(6))
        homes.append({talk: fleet.send(prompt(talk, 70 * turn)) for talk in order})
        fleet.loads.clear()
    assert homes == [dict(enumerate([0, 1, 2] * 2))] * 4


def test_a_shared_system_prompt_does_not_pull_everything_onto_one_engine():
    fleet = Fleet(4)
    ranks = Counter(fleet.send(prompt(0, 2000) + prompt(talk, 40)) for talk in range(1, 17))
    assert len(ranks) == 4
    assert max(ranks.values()) - min(ranks.values()) <= 2


def test_the_choices_of_one_request_stay_together():
    fleet = Fleet(2)
    assert {fleet.send(prompt(0, 100), sibling=choice > 0) for choice in range(6)} == {0}


def test_a_conversation_leaves_an_engine_that_would_make_it_queue():
    fleet = Fleet(2, max_running=2)
    assert [fleet.send(prompt(0, 64 * turn)) for turn in (1, 2, 3)] == [0, 0, 1]


def test_a_prefix_under_another_salt_is_another_prefix():
    fleet = Fleet(2)
    assert [fleet.send(prompt(0, 64), cache_salt=salt) for salt in "abab"] == [0, 1, 0, 1]


def test_what_an_engine_has_no_room_for_is_forgotten_from_its_end():
    fleet = Fleet(1, kv_tokens=4 * 32)
    fleet.send(prompt(0, 3 * 32))
    fleet.send(prompt(1, 3 * 32))
    assert fleet.router.match(fleet.engines[0], prefix_keys(request("a", prompt(0, 3 * 32)))) == 1
