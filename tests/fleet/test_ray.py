"""The Ray Serve application, on a cluster of two nodes without network access."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import stoker
from stoker.fleet.ranks import RankAllocator
from stoker.fleet.settings import read_settings
from tests.engine_client.frontends import prompt
from tests.extras import need
from tests.isolation import run_isolated
from tests.servers import COMPLETIONS, Clients, engine_processes, slow_engines, wait_until

STREAMS, TOKENS = 6, 1500


def test_arguments_may_be_text(monkeypatch):
    monkeypatch.setenv("STOKER_API_KEY", "123")
    settings = read_settings({"model": "a/b", "replicas": "2", "threads": "3", "kv_memory": "1K", "allow_host": "a,b"})
    assert (settings.replicas, settings.allow_host, settings.api_key) == (2, ("a", "b"), "123")
    assert (settings.options.threads, settings.options.kv_memory) == (3, 1024)


@pytest.mark.parametrize("given", [{"thread": "1"}, {"threads": "0"}, {"listen": "x"}, {"max_replicas": "1"}])
def test_a_wrong_argument_is_named(given):
    with pytest.raises(stoker.RequestError, match=next(iter(given))):
        read_settings({"model": "a/b", "replicas": 2} | given)


def test_a_rank_is_reassigned_only_when_its_replica_has_gone(monkeypatch):
    ranks = RankAllocator()
    assert [ranks.rank_of(replica, ()) for replica in "abab"] == [0, 1, 0, 1]
    monkeypatch.setattr("stoker.fleet.ranks._RANK_TIMEOUT", -1)
    assert ranks.rank_of("c", connected={0}) == 1


def test_killing_a_replica_under_load_loses_no_request(tiny):
    need("ray", "ray")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for Ray's socket files
        run_isolated("tests.fleet.test_ray", "kill_a_replica", tiny, folder)


def kill_a_replica(model, folder):
    os.environ.update(HOME=folder, RAY_TMPDIR=folder)  # for the cluster's token and its files
    from ray.cluster_utils import Cluster

    cluster, node = Cluster(), {"num_cpus": 1, "object_store_memory": 100 << 20}
    cluster.add_node(include_dashboard=False, **node)
    cluster.add_node(**node)
    command = [Path(sys.executable).with_name("serve"), "run", "--address", cluster.address, "--non-blocking"]
    subprocess.run([*command, "stoker.fleet:app", f"model={model}", "replicas=2", "disk_cache=0"], check=True)
    server = Clients("http://127.0.0.1:8000")
    wait_until(lambda: server.http.get("/health").status_code == 200)
    engines = engine_processes()
    assert len({engine.parent().ppid() for engine in engines}) == 2, "each node has one"

    def fields(seed):
        return {"prompt": prompt(seed, 70), "seed": seed, "max_tokens": TOKENS, "ignore_eos": True}

    def whole(seed):
        return server.post(COMPLETIONS, **fields(seed)).json()["choices"][0]["text"]

    def stream(seed):
        choices = []
        with server.http.stream("POST", COMPLETIONS, json=fields(seed) | {"stream": True}) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    choices += json.loads(line[6:])["choices"]
        assert choices[-1]["finish_reason"] == "length"
        return "".join(choice["text"] for choice in choices)

    with ThreadPoolExecutor(STREAMS) as pool:
        expected = list(pool.map(whole, range(STREAMS)))
        warm = [server.complete(prompt(seed, 99), max_tokens=1).usage for seed in reversed(range(STREAMS))]
        assert [usage.prompt_tokens_details.cached_tokens for usage in warm] == [64] * STREAMS

        victim, idle = engines[0], sum(engines[0].cpu_times()[:2])
        replica = victim.parent()
        with slow_engines():
            replies = [pool.submit(stream, seed) for seed in range(STREAMS)]
            wait_until(lambda: sum(victim.cpu_times()[:2]) > idle + 0.02)
        victim.suspend()
        assert not all(reply.done() for reply in replies)
        replica.kill()
        with suppress(psutil.NoSuchProcess):
            victim.kill()
        assert [reply.result() for reply in replies] == expected

    session = server.post("/v1/sessions").json()["id"]
    assert server.post(COMPLETIONS, prompt="a", max_tokens=1, session={"id": session}).status_code == 200
    wait_until(lambda: len(set(engine_processes()) - {victim}) == 2, 300)
