"""Real `stoker engine` processes that dial in: one prefills, and one decodes."""

import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import stoker
from stoker.engine_client.disagg import disaggregate
from stoker.protocol.engine import EngineInfo
from tests.engine.driving import request
from tests.engine_client.frontends import SCORED, listening, model_over, pinned, prompt
from tests.servers import wait_until

LONG = 500


@pytest.fixture(scope="module")
def fleet(tiny):
    """As on two hosts, the prefill engine has its own copy of the model, under another name."""
    paths = {"decode": tiny, "prefill": shutil.copytree(tiny, tiny.with_name("copy"), copy_function=shutil.copy)}
    with listening(tiny, engines=2) as engines, ExitStack() as stack:
        processes = []
        for index, (role, path) in enumerate(paths.items()):
            command = [sys.executable, "-m", "stoker", "engine", path, "--connect", engines.address, "--role", role]
            command += f"--index {index} --bootstrap-port 0 --threads 1 --disk-cache 0 --speculate off".split()
            processes.append(stack.enter_context(subprocess.Popen(command)))
            stack.callback(processes[-1].kill)
        yield SimpleNamespace(engines=engines, model=model_over(engines), prefill=processes[1])


def computed(fleet):
    fleet.engines.state(60)
    return {engine.rank: engine.state.computed_tokens for engine in fleet.engines._registry.engines}


def work_for(fleet, completion_of):
    """The reply, and the tokens that each engine computed for it."""
    before = computed(fleet)
    reply = completion_of(fleet.model).result()
    return reply, [count - before[rank] for rank, count in sorted(computed(fleet).items())]


@pytest.fixture(scope="module")
def whole(tiny):
    with stoker.load(tiny, threads=1, disk_cache=0) as model:
        yield model


def test_a_disaggregated_reply_has_the_bits_of_one_engine(fleet, whole):
    def ask(model):
        return model.complete(prompt(1, LONG), max_tokens=8, **SCORED)

    reply, (decoded, prefilled) = work_for(fleet, ask)
    assert (reply.choices, reply.usage.cached_tokens) == (ask(whole).result().choices, 0)
    assert decoded <= 32 + 8
    assert prefilled >= LONG - 32


def test_short_cached_and_scored_prompts_are_not_disaggregated(fleet):
    fleet.model.complete(prompt(2, LONG), max_tokens=1).result()
    for tokens, keywords in [(prompt(3, 50), {}), (prompt(2, LONG + 9), {}), (prompt(4, LONG), {"echo": True})]:
        _, (_, prefilled) = work_for(fleet, lambda m: m.complete(tokens, max_tokens=1, **SCORED | keywords))  # noqa: B023
        assert prefilled == 0


def test_cancelling_stops_both_engines(fleet):
    completion = fleet.model.complete(prompt(5, 60_000))
    wait_until(lambda: fleet.engines.loads == {0: 1, 1: 1})
    completion.cancel()
    assert completion.result().finish_reason == "aborted"
    wait_until(lambda: not any(fleet.engines.state(60).running.values()))
    assert computed(fleet)[1] < 60_000


def test_a_prefill_engine_has_no_rank_to_pin(fleet):
    with pytest.raises(stoker.RequestError, match="data_parallel_rank"):
        fleet.engines.submit([pinned(1)], None)


def test_blocks_served_on_every_address_are_fetched_from_the_one_that_dialled():
    info = EngineInfo(role="prefill", bootstrap_host="0.0.0.0", bootstrap_port=9)
    engine = SimpleNamespace(info=info, connection=SimpleNamespace(host="127.0.0.9"))
    decode, prefill = disaggregate(request("a", [1]), engine)
    assert (decode.kv_transfer.host, decode.kv_transfer) == ("127.0.0.9", prefill.kv_transfer)


def test_the_decode_engine_does_it_all_once_the_prefill_engine_is_killed(fleet, whole):
    def ask(model, seed):
        return model.complete(prompt(seed, LONG), max_tokens=8, **SCORED)

    fleet.prefill.send_signal(signal.SIGSTOP)
    midway = ask(fleet.model, 6)
    wait_until(lambda: fleet.engines.loads[1])
    fleet.prefill.kill()
    assert midway.result().choices == ask(whole, 6).result().choices
    wait_until(lambda: fleet.engines.loads == {0: 0})
    assert ask(fleet.model, 7).result().choices == ask(whole, 7).result().choices
