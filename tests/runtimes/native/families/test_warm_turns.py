"""A conversation's next prompt finds all but 64 of its old tokens in the cache, also after a restart."""

import random
from functools import partial

import pytest

import stoker
from stoker.engine.kv_cache import prefix_cache
from stoker.engine.kv_cache.disk import DiskCache
from tests.engine.driving import request, run_one, wait_for_writes
from tests.engine.fake_runtime import fake_engine, prompt
from tests.fim_models import write_fim_model
from tests.runtimes.forward import load
from tests.runtimes.native.families.engines import hybrid_engine, write_hybrid
from tests.runtimes.native.families.tiny import VOCAB, write_family

FAMILIES = ["qwen3", "qwen3_5", "gemma3", "gemma4"]
TOKENS = random.Random(0).choices(range(3, VOCAB), k=400)
REPLY = 200
MAX_RECOMPUTED = 64


def diverging(history, kept):
    """Returns a prompt that has exactly `kept` tokens in common with the history."""
    return [*history[:kept], 4 if history[kept : kept + 1] == [3] else 3, *TOKENS[:20]]


def check_every_ending(path, length, backs, restarts, **options):
    """Each prompt diverges this far back from the end of the first prompt, or from the end of its reply."""
    in_prompt, in_reply = backs
    first = request("a", TOKENS[:length], REPLY, ignore_eos=True)
    for kept in [*(length - back for back in in_prompt), *(length + REPLY - back for back in in_reply)]:
        start = partial(hybrid_engine, path, disk=partial(DiskCache, limit=1 << 30) if restarts else None, **options)
        engine = start()
        history = first.prompt_ids + run_one(engine, first).tokens
        if restarts:
            wait_for_writes(engine.scheduler.cache.disk)
            engine = start()
        second = request("b", diverging(history, kept), 2)
        warm = run_one(engine, second)
        assert 0 <= kept - warm.cached <= MAX_RECOMPUTED, kept
        assert warm == run_one(hybrid_engine(path, **options), second)
        if restarts:
            wait_for_writes(engine.scheduler.cache.disk)
            engine.flush()


@pytest.mark.parametrize(("family", "restarts"), [("qwen3_5", True), ("gemma3", False)])
def test_a_prompt_that_diverges_near_the_last_ones_end_or_in_its_reply(tmp_path, home, family, restarts):
    check_every_ending(write_family(family, tmp_path / "model"), 290, ([5], [12, 110]), restarts)


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("length", [289, 303, 320])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_layer_at_every_alignment(tmp_path, home, family, length, restarts):
    backs = [0, 1, 2, 16], [0, 1, 10, 41, 72, 137, 199]
    check_every_ending(write_family(family, tmp_path / "model"), length, backs, restarts)


@pytest.mark.slow
def test_drafts_skip_no_snapshot(tmp_path, home):
    path = write_hybrid("qwen3_5_moe", tmp_path / "model")
    check_every_ending(path, 290, ([5], [0, 12, 60, 110]), True, speculate="mtp")


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_an_engine_process_that_is_closed_straight_after_the_reply(tmp_path, home, family):
    folder = write_fim_model(tmp_path / "model", "qwen")
    size = load(folder).capabilities.vocab_size
    write_family(family, folder, vocab_size=size, vocab_size_per_layer_input=size)
    with stoker.load(folder, kv_memory="64M", threads=1) as model:
        history = TOKENS[:290] + model.complete(TOKENS[:290], max_tokens=REPLY, ignore_eos=True).result().token_ids
    with stoker.load(folder, kv_memory="64M", threads=1) as model:
        for kept in (285, 380, 478, 490):
            usage = model.complete(diverging(history, kept), max_tokens=1).result().usage
            assert 0 <= kept - usage.cached_tokens <= MAX_RECOMPUTED


def test_a_reply_with_large_snapshots_keeps_only_its_last_two(monkeypatch):
    monkeypatch.setattr(prefix_cache, "_REPLY_BYTES", 1)
    engine = fake_engine(False)
    run_one(engine, request("a", prompt(0, 10), 45, ignore_eos=True))
    assert [node.length for node in engine.scheduler.cache._snapshots.values()] == [8, 48, 52]


def test_earlier_snapshots_leave_a_full_disk_before_the_conversations_end(tmp_path, home):
    path = write_family("qwen3_5", tmp_path / "model")
    runtime = load(path)
    limit = runtime.cost(1200) + 8 * runtime.cost(0)  # The turns write about twice this.
    history = []
    for turn in range(8):
        engine = hybrid_engine(path, disk=partial(DiskCache, limit=limit))
        asked = request("a", history + TOKENS[turn : turn + 50], 100, ignore_eos=True)
        outcome = run_one(engine, asked)
        wait_for_writes(engine.scheduler.cache.disk)
        assert len(history) - outcome.cached <= MAX_RECOMPUTED
        history = asked.prompt_ids + outcome.tokens
    assert engine.scheduler.cache.disk.size > 0.8 * limit
