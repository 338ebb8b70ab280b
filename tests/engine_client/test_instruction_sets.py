"""Engines of different instruction sets share a disk cache, and continue each other's replies."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

import stoker
from stoker._kernels import supported_isas
from tests.engine_client.frontends import SCORED, listening, model_over, prompt
from tests.servers import wait_until

BEST, *OTHERS = supported_isas()


@pytest.mark.parametrize("kv_bits", [8, pytest.param(16, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "other", [pytest.param(isa, marks=() if isa == "plain" else pytest.mark.slow) for isa in OTHERS]
)
def test_a_disk_cache_written_under_one_instruction_set_is_used_under_another(tiny, home, monkeypatch, other, kv_bits):
    replies = []
    for isa in (BEST, other):
        monkeypatch.setenv("STOKER_ISA", isa)
        with stoker.load(tiny, threads=1, kv_bits=kv_bits) as model:
            replies.append(model.complete(prompt(1, 300), max_tokens=8, **SCORED).result())
    cold, warm = replies
    assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, 288)
    assert warm.choices == cold.choices
    assert warm.system_fingerprint == cold.system_fingerprint is not None


@pytest.mark.slow
@pytest.mark.parametrize("other", OTHERS)
def test_a_stream_fails_over_to_another_instruction_set_with_the_same_bits(tiny, other):
    with listening(tiny, engines=2) as engines, ExitStack() as stack:
        processes = []
        for index, isa in enumerate((other, BEST)):
            command = [sys.executable, "-m", "stoker", "engine", tiny, "--connect", engines.address]
            command += f"--index {index} --threads 1 --disk-cache 0 --speculate off".split()
            processes.append(stack.enter_context(subprocess.Popen(command, env=os.environ | {"STOKER_ISA": isa})))
            stack.callback(processes[-1].kill)
        model = model_over(engines)

        # The stream outlasts the test, so the engine cannot finish it before it is killed.
        stream = model.complete(prompt(1, 300), max_tokens=60_000, data_parallel_rank=0, **SCORED)
        frames = stream.frames()
        next(frame for frame in frames if frame.usage.completion_tokens >= 8)
        processes[0].kill()
        wait_until(lambda: 0 not in engines.loads)
        (inflight,) = engines._tracker._inflight.values()
        enough = inflight.completion_tokens + 40
        next(frame for frame in frames if frame.usage.completion_tokens >= enough)
        stream.cancel()
        reply = stream.result()
        expected = model.complete(prompt(1, 300), max_tokens=len(reply.token_ids), **SCORED).result()
    assert reply.logprobs == expected.logprobs
    assert reply.system_fingerprint == expected.system_fingerprint is not None
