"""Disaggregated prefill with two real `stoker engine` processes."""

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
from tests.adapters import write_seeded
from tests.engine.driving import request
from tests.engine_client.frontends import SCORED, listening, model_over, pinned, prompt
from tests.servers import wait_until

LONG = 500


@pytest.fixture(scope="module")
def cluster(tiny):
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


def computed(cluster):
    cluster.engines.state(60)
    return {engine.rank: engine.state.computed_tokens for engine in cluster.engines._registry.engines}


def work_for(cluster, completion_of):
    """Returns the reply, and the number of tokens that each engine computed for it."""
    before = computed(cluster)
    reply = completion_of(cluster.model).result()
    return reply, [count - before[rank] for rank, count in sorted(computed(cluster).items())]


def test_an_adapters_prompt_is_prefilled_with_it(cluster, tiny, single_engine, tmp_path):
    for pipeline in (cluster.model._pipeline, single_engine._pipeline):
        pipeline.adapters.load(pipeline.engine, "tuned", write_seeded(tmp_path, tiny), replace=False)

    def complete(model):
        return model.complete(prompt(77, LONG), adapter="tuned", max_tokens=5, **SCORED)

    reply, (decode, prefill) = work_for(cluster, complete)
    assert decode < LONG // 2 < prefill
    assert reply.choices == complete(single_engine).result().choices


@pytest.fixture(scope="module")
def single_engine(tiny):
    with stoker.load(tiny, threads=1, disk_cache=0) as model:
        yield model


def test_a_disaggregated_reply_has_the_bits_of_one_engine(cluster, single_engine):
    def ask(model):
        return model.complete(prompt(1, LONG), max_tokens=8, **SCORED)

    reply, (decoded, prefilled) = work_for(cluster, ask)
    assert (reply.choices, reply.usage.cached_tokens) == (ask(single_engine).result().choices, 0)
    assert decoded <= 32 + 8
    assert prefilled >= LONG - 32


def test_short_cached_and_scored_prompts_are_not_disaggregated(cluster):
    cluster.model.complete(prompt(2, LONG), max_tokens=1).result()
    for tokens, keywords in [(prompt(3, 50), {}), (prompt(2, LONG + 9), {}), (prompt(4, LONG), {"echo": True})]:
        _, (_, prefilled) = work_for(cluster, lambda m: m.complete(tokens, max_tokens=1, **SCORED | keywords))  # noqa: B023
        assert prefilled == 0


def test_cancelling_stops_both_engines(cluster):
    completion = cluster.model.complete(prompt(5, 60_000))
    wait_until(lambda: cluster.engines.loads == {0: 1, 1: 1})
    completion.cancel()
    assert completion.result().finish_reason == "aborted"
    wait_until(lambda: not any(cluster.engines.state(60).running.values()))
    assert computed(cluster)[1] < 60_000


def test_a_request_cannot_be_pinned_to_a_prefill_engine(cluster):
    with pytest.raises(stoker.RequestError, match="data_parallel_rank"):
        cluster.engines.submit([pinned(1)], None)


def test_a_wildcard_bootstrap_host_becomes_the_address_that_the_engine_connected_from():
    info = EngineInfo(role="prefill", bootstrap_host="0.0.0.0", bootstrap_port=9)
    engine = SimpleNamespace(info=info, connection=SimpleNamespace(host="127.0.0.9"))
    decode, prefill = disaggregate(request("a", [1]), engine)
    assert (decode.kv_transfer.host, decode.kv_transfer) == ("127.0.0.9", prefill.kv_transfer)


def test_the_decode_engine_prefills_for_itself_once_the_prefill_engine_is_killed(cluster, single_engine):
    def ask(model, seed):
        return model.complete(prompt(seed, LONG), max_tokens=8, **SCORED)

    cluster.prefill.send_signal(signal.SIGSTOP)
    interrupted = ask(cluster.model, 6)
    wait_until(lambda: cluster.engines.loads[1])
    cluster.prefill.kill()
    assert interrupted.result().choices == ask(single_engine, 6).result().choices
    wait_until(lambda: cluster.engines.loads == {0: 0})
    assert ask(cluster.model, 7).result().choices == ask(single_engine, 7).result().choices
