"""Which engine gets a request."""

from collections import Counter
from types import SimpleNamespace

from stoker.engine_client.registry import EngineHandle
from stoker.engine_client.router import Router, prefix_keys
from stoker.protocol.engine import EngineSpec
from tests.engine.driving import request
from tests.engine_client.frontends import prompt


class Cluster:
    """Requests stay on their engine until the test clears `loads`."""

    def __init__(self, size, **spec):
        self.engines = [EngineHandle(SimpleNamespace(rank=rank), EngineSpec(**spec)) for rank in range(size)]
        self.router = Router()
        self.loads = Counter()

    def send(self, tokens, *, sibling=False, **fields):
        keys = prefix_keys(request("a", tokens, **fields))
        engine = self.router.choose(self.engines, keys, self.loads, sibling=sibling)
        self.router.remember(engine, keys)
        self.loads[engine] += 1
        return engine.rank


def test_conversations_are_balanced_and_then_stay_on_their_engines():
    cluster = Cluster(3)
    ranks_by_turn = []
    for turn in range(1, 5):
        order = range(6) if turn % 2 else reversed(range(6))
        ranks_by_turn.append({chat: cluster.send(prompt(chat, 70 * turn)) for chat in order})
        cluster.loads.clear()
    assert ranks_by_turn == [dict(enumerate([0, 1, 2] * 2))] * 4


def test_a_shared_system_prompt_does_not_route_everything_to_one_engine():
    cluster = Cluster(4)
    ranks = Counter(cluster.send(prompt(0, 2000) + prompt(chat, 40)) for chat in range(1, 17))
    assert len(ranks) == 4
    assert max(ranks.values()) - min(ranks.values()) <= 2


def test_the_choices_of_one_request_stay_together():
    cluster = Cluster(2)
    assert {cluster.send(prompt(0, 100), sibling=choice > 0) for choice in range(6)} == {0}


def test_a_conversation_leaves_an_engine_that_would_make_it_queue():
    cluster = Cluster(2, max_running=2)
    assert [cluster.send(prompt(0, 64 * turn)) for turn in (1, 2, 3)] == [0, 0, 1]


def test_a_prefix_with_another_salt_does_not_match():
    cluster = Cluster(2)
    assert [cluster.send(prompt(0, 64), cache_salt=salt) for salt in "abab"] == [0, 1, 0, 1]


def test_blocks_beyond_an_engines_capacity_are_evicted_from_the_end_of_a_prefix():
    cluster = Cluster(1, kv_tokens=4 * 32)
    cluster.send(prompt(0, 3 * 32))
    cluster.send(prompt(1, 3 * 32))
    assert cluster.router.match(cluster.engines[0], prefix_keys(request("a", prompt(0, 3 * 32)))) == 1
