"""On the native runtime, a request's bits do not depend on batching, chunking, caching, threads or preemption."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker._kernels import supported_isas
from stoker.engine.engine import Engine
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from stoker.runtimes.loading import load_runtime
from tests.checkpoints import TINY_CONFIG, write_tiny
from tests.engine.driving import examples, request, resumed, run, run_one, workloads
from tests.oracle import EXPECTED
from tests.runtimes.native.families.engines import HYBRIDS, hybrid_engine, write_hybrid


def native_engine(path, *, step_tokens=256, step_seconds=None, blocks=None, **options):
    checkpoint = open_checkpoint(path)
    runtime = load_runtime(checkpoint, EngineOptions(**options))
    if blocks:
        runtime = load_runtime(checkpoint, EngineOptions(kv_memory=blocks * runtime.cost(1), **options))
    return Engine(runtime, checkpoint.end_tokens, step_tokens=step_tokens, step_seconds=step_seconds)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"), hidden_size=256, intermediate_size=768, num_key_value_heads=1)


@pytest.mark.parametrize(
    "isa", [pytest.param(isa, marks=[pytest.mark.slow] * (isa == "plain")) for isa in supported_isas()]
)
@examples(8)
@given(
    workload=workloads(vocab=TINY_CONFIG["vocab_size"], max_prompt=540, max_reply=60, max_requests=4),
    numerics=st.fixed_dictionaries(
        {"weights": st.sampled_from(["q8", "q4", "bf16"]), "kv_bits": st.sampled_from([16, 8])}
    ),
    threads=st.integers(1, 5),
    step_tokens=st.integers(3, 400),
    step_seconds=st.sampled_from([1e-3, None, 0.1]),
    blocks=st.sampled_from([19, 25, 200]),
    fraction=st.floats(0, 0.99),
)
def test_batching_chunking_caching_threads_and_resuming(
    tiny, isa, workload, numerics, threads, step_tokens, step_seconds, blocks, fraction
):
    requests, arrivals = workload
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_ISA", isa)
        alone = {one.rid: run_one(native_engine(tiny, threads=1, kv_memory=2**21, **numerics), one) for one in requests}
        engine = native_engine(
            tiny, threads=threads, step_tokens=step_tokens, step_seconds=step_seconds, blocks=blocks, **numerics
        )
    check_against(alone, engine, requests, arrivals, fraction)


def check_against(alone, engine, requests, arrivals, fraction):
    assert run(engine, requests, arrivals) == alone
    assert run(engine, requests[::-1]) == alone
    for one in requests:
        whole = alone[one.rid]
        cut = int(len(whole.tokens) * fraction)
        assert run_one(engine, resumed(one, whole.tokens[:cut])).scores == whole.scores[cut:]

    while engine.scheduler.cache.evict():
        pass
    assert engine.scheduler.runtime.pool.free_blocks == engine.scheduler.runtime.pool.storage.blocks


@pytest.fixture(scope="module", params=HYBRIDS)
def hybrid(request, tmp_path_factory):
    return write_hybrid(request.param, tmp_path_factory.mktemp(request.param))


@examples(6)
@given(
    workload=workloads(vocab=TINY_CONFIG["vocab_size"], max_prompt=420, max_reply=60, max_requests=4),
    kv_bits=st.sampled_from([16, 8]),
    setting=st.fixed_dictionaries(
        {
            "threads": st.integers(1, 3),
            "step_tokens": st.integers(7, 400),
            "slots": st.sampled_from([1, 2, 3, 30]),
            "speculate": st.sampled_from(["auto", "lookup", "off"]),
        }
    ),
    fraction=st.floats(0, 0.99),
)
def test_windowed_and_recurrent_layers(hybrid, workload, kv_bits, setting, fraction):
    requests, arrivals = workload
    alone = {one.rid: run_one(hybrid_engine(hybrid, kv_bits=kv_bits), one) for one in requests}
    check_against(alone, hybrid_engine(hybrid, kv_bits=kv_bits, tokens=512, **setting), requests, arrivals, fraction)


def test_windowed_and_recurrent_layers_under_preemption_while_drafting(hybrid):
    requests = [
        request(f"r{i}", range(3 + i, 30 + 20 * i), 130, temperature=i / 4, seed=i, ignore_eos=True) for i in range(3)
    ]
    alone = run(hybrid_engine(hybrid, max_running=1), requests)
    engine = hybrid_engine(hybrid, slots=2, tokens=224, speculate="auto")
    outcomes = run(engine, requests)
    assert outcomes == alone
    assert engine.scheduler.preemptions > 0
    assert any(outcome.speculation for outcome in outcomes.values())


@pytest.mark.slow
def test_the_real_model_under_preemption(small_model_path):
    text = np.load(EXPECTED)["small_tokens"].tolist()
    requests = [
        request(f"r{i}", text[: 20 + 9 * i], 40, score_from=score_from, temperature=0.9, seed=i, ignore_eos=True)
        for i, score_from in enumerate([0, -1, 30, -1])
    ]
    alone = {one.rid: run_one(native_engine(small_model_path, threads=2), one) for one in requests}
    engine = native_engine(small_model_path, threads=3, step_tokens=23, blocks=4)
    assert run(engine, requests) == alone
    assert engine.scheduler.preemptions > 0
    warm = run_one(engine, requests[-1])
    assert (warm, warm.cached) == (alone["r3"], 32)
