"""Two child engines behind one model."""

import json
import os
import signal
from types import SimpleNamespace

import psutil
import pytest

import stoker
from stoker.hardware import default_threads
from tests.engine_client.frontends import SCORED, pinned, prompt
from tests.servers import wait_until

OPTIONS = {"disk_cache": 0, "speculate": "off"}  # A shared disk cache would hide bad routing.


@pytest.fixture(scope="module")
def one(tiny):
    with stoker.load(tiny, threads=1, **OPTIONS) as model:
        yield model


@pytest.fixture(scope="module")
def two(tiny):
    with stoker.load(tiny, engines=2, **OPTIONS) as model:
        yield model


@pytest.fixture
def engines(two):
    wait_until(lambda: two._pipeline.engine.loads == {0: 0, 1: 0})
    return two._pipeline.engine


def options_of(pid):
    return json.loads(psutil.Process(pid).cmdline()[-1])["options"]


def hit_rate(model):
    chats = [prompt(0, 96) for _ in range(8)]
    cached = total = 0
    for turn in range(5):
        chats = [chat + prompt(100 + 10 * turn + number, 64) for number, chat in enumerate(chats)]
        completions = [model.complete(chat, max_tokens=40, temperature=0, ignore_eos=True) for chat in chats]
        for chat, completion in zip(chats, completions, strict=True):
            usage = completion.result().usage
            cached += usage.cached_tokens
            total += usage.prompt_tokens
            chat += completion.tokens()
        chats = chats[3:] + chats[:3]  # This keeps round-robin routing from passing the test.
    return cached / total


def test_the_engines_divide_the_threads_and_memory(engines):
    first, second = map(options_of, engines.pids)
    assert first["threads"] == second["threads"] == max(1, default_threads() // 2)
    assert first["kv_memory"] + second["kv_memory"] <= psutil.virtual_memory().total / 2


def test_two_engines_keep_the_cache_hit_rate_of_one(one, two, engines):
    alone = hit_rate(one)
    assert hit_rate(two) >= 0.9 * alone
    assert alone > 0.7
    state = engines.state(60)
    assert state.computed_tokens == sum(engine.state.computed_tokens for engine in engines._registry.engines)


def test_a_rank_pins_a_request(engines):
    rids = [f"pinned {number}" for number in range(3)]
    engines.submit([pinned(1, rid, 60_000) for rid in rids], SimpleNamespace(on_output=lambda _output: None))
    wait_until(lambda: engines.loads == {0: 0, 1: 3})
    engines.abort(rids)
    with pytest.raises(stoker.RequestError, match="one of 0, 1") as caught:
        engines.submit([pinned(2)], None)
    assert caught.value.param == "data_parallel_rank"


def test_the_requests_of_a_dead_engine_resume_on_the_other(one, two, engines):
    def start(model):
        return [model.complete(prompt(seed, 40), n=2, max_tokens=60, **SCORED) for seed in range(3)]

    victim = engines.pids[1]
    restarts = engines.restarts
    os.kill(victim, signal.SIGSTOP)  # It must not finish its requests before it is killed.
    completions = start(two)
    wait_until(lambda: engines.loads[1])
    os.kill(victim, signal.SIGKILL)
    assert [reply.result().choices for reply in completions] == [reply.result().choices for reply in start(one)]
    wait_until(lambda: engines.restarts == restarts + 1)


def test_a_restart_keeps_the_context_without_setting_the_option(tiny):
    """The layers' layout depends on the `context` option, so setting it to the reduced context could change bits."""
    with stoker.load(tiny, kv_memory="1M", **OPTIONS) as model:
        engines = model._pipeline.engine
        assert model.context < 65536
        os.kill(engines.pids[0], signal.SIGKILL)
        wait_until(lambda: engines.restarts)
        assert options_of(engines.pids[0])["context"] is None
        assert engines._registry.engines[0].spec.context == model.context
