"""What only the CUDA backend has to show. The kernels' own tests and the golden hashes also run on it."""

import random
from collections import Counter

import numpy as np
import pytest

from stoker.engine.engine import Engine
from stoker.engine.kv_cache.disk import DiskCache
from stoker.engine.sampling.logit_processors import LogitProcessors
from stoker.engine.speculation.draft_model import ModelDrafter
from stoker.engine.speculation.mtp import MTPDrafter
from stoker.engine.speculation.speculator import Speculator
from stoker.runtimes.base import Span
from stoker.runtimes.native.cuda import driver
from stoker.runtimes.native.self_test.checks import run_checks
from tests.devices import backend_for
from tests.engine.driving import request, run, run_one, wait_for_writes, with_free_drafts
from tests.kernels.graphs import assert_same_bits
from tests.runtimes.forward import forward, load
from tests.runtimes.native.families import tiny

pytestmark = pytest.mark.usefixtures("gpu")
TOKENS = random.Random(0).choices(range(3, 200), k=2200)
OPTIONS = {"kv_memory": 1 << 25, "threads": 1}


def on_both(path, **options):
    return load(path, **OPTIONS, **options), load(path, device="cpu", **OPTIONS, **options)


def test_the_self_test_passes():
    run_checks(backend_for("cuda"))


@pytest.mark.parametrize("kv_bits", [8, 16])
@pytest.mark.parametrize("family", ["qwen3", "mistral_window", "qwen3_5"])
def test_the_disk_cache_serves_both_devices(family, kv_bits, tmp_path, home):
    runtimes = on_both(tiny.write_family(family, tmp_path), kv_bits=kv_bits)
    assert len({runtime.capabilities.fingerprint for runtime in runtimes}) == 1
    for start, (writer, reader) in enumerate([runtimes, runtimes[::-1]]):
        outcomes = []
        for runtime in (writer, reader):
            engine = Engine(runtime, frozenset(), disk=(disk := DiskCache(runtime.capabilities.fingerprint, 1 << 30)))
            outcomes.append(run_one(engine, request("one", TOKENS[start : start + 100])))
            wait_for_writes(disk)
        assert [outcome.cached for outcome in outcomes] == [0, 96]
        assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_an_export_has_the_bytes_of_the_cpu(family, tmp_path):
    exports = []
    for runtime in on_both(tiny.write_family(family, tmp_path)):
        forward(runtime, TOKENS[:60], state := runtime.new_state())
        assert runtime.reserve(state, 64)
        runtime.step([Span(state, TOKENS[60:64], 0, num_draft_tokens=3)])
        exports.append(runtime.export_state(state, 0))
    assert exports[0] == exports[1]


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_moe", "qwen3_5"])
def test_batches_with_drafts_get_the_replies_of_the_cpu(family, tmp_path):
    path, rng = tiny.write_family(family, tmp_path), random.Random(1)
    prompts = [TOKENS[: rng.choice([0, 70, 270])] + rng.choices(range(3, 200), k=9) for _ in range(7)]
    requests = [request(f"r{index}", prompt, 9, top_p=0.9, seed=index) for index, prompt in enumerate(prompts)]
    on_gpu, on_cpu = on_both(path)
    drafter = MTPDrafter(on_gpu) if on_gpu.capabilities.has_mtp else ModelDrafter(load(path, **OPTIONS), tiny.VOCAB)
    speculator = Speculator(drafter, always_draft=True)
    with_free_drafts(speculator)
    engine = Engine(on_gpu, frozenset(), speculator)
    assert run(engine, requests, [rng.randrange(4) for _ in requests]) == run(Engine(on_cpu, frozenset()), requests)
    assert engine.state().drafted_tokens > 0


def test_the_real_model_replies_as_on_the_cpu(small_model_path):
    one = request("one", TOKENS[:9], 4, top_p=0.9, score_from=0)
    on_gpu, on_cpu = (run_one(Engine(runtime, frozenset()), one) for runtime in on_both(small_model_path))
    assert on_gpu == on_cpu
    assert len(on_gpu.tokens) == one.max_tokens


def test_a_step_beyond_the_reserved_buffers_changes_no_result(tmp_path):
    path = tiny.write_family("qwen3", tmp_path, num_hidden_layers=1, max_position_embeddings=4096)
    on_gpu, on_cpu = on_both(path)
    for count in (3, len(TOKENS), 3):
        assert_same_bits(forward(on_gpu, TOKENS[:count]), forward(on_cpu, TOKENS[:count]))


def lower_even_tokens(logits, prompt, output, params):
    logits[::2] -= 3
    return logits


def test_a_logit_processor_and_hidden_states_get_copies_on_the_host(tmp_path):
    processors = LogitProcessors([f"lower={__name__}:lower_even_tokens"])
    one = request("one", TOKENS[:9], custom_logit_processor="lower")
    runtimes = on_both(tiny.write_family("qwen3", tmp_path))
    first, second = (run_one(Engine(runtime, frozenset(), processors=processors), one) for runtime in runtimes)
    assert first == second
    assert len(first.tokens) == one.max_tokens
    assert_same_bits(*(runtime.hidden_states() for runtime in runtimes))


def test_logits_on_the_device_are_indexed_as_an_array_is(tmp_path):
    runtime = load(tiny.write_family("qwen3", tmp_path), **OPTIONS)
    state = runtime.new_state()
    assert runtime.reserve(state, 5)
    logits = runtime.step([Span(state, TOKENS[:5], 5)])
    for index in np.s_[2, -1, 1:3, 4:2, ::2, (slice(1, None), slice(7, 20)), (3, slice(9)), (1, 2), [0, 3]]:
        np.testing.assert_array_equal(logits[index], logits.copy()[index], strict=True)


def test_a_decode_step_is_one_graph_launch_and_only_its_sample_comes_back(tmp_path, monkeypatch):
    engine = Engine(load(tiny.write_family("qwen3_moe", tmp_path), **OPTIONS), frozenset())
    engine.add(request("one", TOKENS[:5], 20, top=0))
    for _ in range(3):
        engine.step()
    calls, real_call = [], driver.call
    monkeypatch.setattr(driver, "call", lambda *call: calls.append(call) or real_call(*call))
    engine.step()
    counts = Counter(name for name, *_ in calls)
    assert (counts["cuGraphLaunch"], counts["cuLaunchKernelEx"], counts["cuMemAlloc_v2"]) == (1, 1, 0)
    assert [call[3] for call in calls if call[0] == "cuMemcpyDtoHAsync_v2"] == [8]
