"""What windowed and recurrent layers cost, in recomputed tokens and in memory."""

import random

import pytest

import stoker
from stoker.engine.engine import Engine
from stoker.engine.speculation.loading import load_with_speculator
from stoker.errors import ModelError
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from tests.engine.driving import request, run_one, with_free_drafts
from tests.fim_models import ids_of, write_fim_model
from tests.runtimes.forward import forward, load
from tests.runtimes.native.families.engines import hybrid_engine
from tests.runtimes.native.families.tiny import VOCAB, write_family
from tests.servers import user

PROMPT = random.Random(0).choices(range(3, VOCAB), k=2000)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("length", [2000, 1986])  # the second change reaches into the last whole block
def test_a_changed_ending_resumes_near_the_end(tmp_path, family, length):
    path, changed = write_family(family, tmp_path), request("b", [*PROMPT[: length - 5], 3, 4, 5, 6, 7])
    engine = hybrid_engine(path)
    run_one(engine, request("a", PROMPT[:length]))
    warm = run_one(engine, changed)
    assert length - warm.cached <= 256
    assert warm == run_one(hybrid_engine(path), changed)


@pytest.mark.parametrize(
    ("family", "drafter"), [("qwen3_5", "qwen3_5"), ("gemma4", "qwen3_5"), ("qwen3", "mistral_window")]
)
def test_a_draft_model_that_cannot_truncate_changes_no_bit(tmp_path, family, drafter):
    path, smaller = write_family(family, tmp_path / "model"), write_family(drafter, tmp_path / "drafter")
    options = EngineOptions(speculate=f"draft:{smaller}", kv_memory=1 << 24, threads=1)
    runtime, speculator = load_with_speculator(open_checkpoint(path), options)
    with_free_drafts(speculator).drafters = speculator.drafters[-1:]  # Prompt lookup would add rejected tokens.
    one = request("a", PROMPT[:300], 100, ignore_eos=True)
    drafted = run_one(Engine(runtime, frozenset({2}), speculator), one)
    assert drafted == run_one(hybrid_engine(path), one)
    assert drafted.speculation["drafted"] > 0
    assert (drafted.speculation["accepted"] == drafted.speculation["drafted"]) == (family == drafter)


def test_messages_name_the_draft_model_when_only_it_lacks_memory(tmp_path, caplog):
    path, smaller = write_family("qwen3", tmp_path / "model"), write_family("qwen3_5", tmp_path / "drafter")
    options = {"speculate": f"draft:{smaller}", "context": 64, "threads": 1}
    with pytest.raises(ModelError, match=r"the draft model.* raise kv_memory"):
        load_with_speculator(open_checkpoint(path), EngineOptions(kv_memory=1 << 18, **options))
    load_with_speculator(open_checkpoint(path), EngineOptions(kv_memory=1 << 21, **options))
    assert f"the context is lowered from 4096 for {smaller}" in caplog.text


def test_windowed_layers_do_not_grow(tmp_path):
    """Five of its six layers have a window, so it grows as a model of one layer does."""
    path = write_family("gemma3", tmp_path / "six")
    runtimes = [load(path), load(write_family("qwen3", tmp_path / "one", num_hidden_layers=1))]
    growths = []
    for runtime in runtimes:
        state, used = runtime.new_state(), []
        for start in range(0, 2000, 200):
            forward(runtime, PROMPT[start : start + 200], state, start)
            used.append(runtime.capabilities.memory - runtime.pool.free_blocks * runtime.pool.block_bytes)
        growths.append([later - used[0] for later in used])
    assert growths[0] == growths[1]
    assert growths[0][-1] > 0


def test_a_session_on_a_recurrent_model_is_warm_and_resumes_exactly(tmp_path):
    folder = write_fim_model(tmp_path, "qwen")
    write_family("qwen3_5", folder, vocab_size=load(folder).capabilities.vocab_size)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant:{% endif %}"
    )
    question = user("Why is the sky blue? " * 8)
    sampling = {"seed": 4, "temperature": 1, "logit_bias": dict.fromkeys(ids_of(folder, "abcdefgh"), 100)}
    with stoker.load(folder, speculate="mtp", kv_memory="16M") as model:
        session = model.session()
        first = session.chat(question, max_tokens=30, **sampling).result()
        rest = session.resume(max_tokens=50).result()
        second = session.chat(user("And at night?"), max_tokens=4, **sampling).result()
        assert first.token_ids + rest.token_ids == model.chat(question, max_tokens=80, **sampling).result().token_ids
    assert second.usage.cached_tokens > first.usage.prompt_tokens + 80 - 33
    assert first.speculation.drafted > 0


def test_a_changed_ending_resumes_near_the_end_in_little_memory_too(tmp_path):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 8}
    engine = hybrid_engine(write_family("qwen3_5", tmp_path, **sizes), slots=5, tokens=2400)
    run_one(engine, request("a", PROMPT, 80, ignore_eos=True))
    assert run_one(engine, request("b", [*PROMPT[:-30], *[3] * 30])).cached >= len(PROMPT) - 256


def test_unused_slots_are_reused_and_give_way_to_blocks(tmp_path):
    path = write_family("qwen3_5", tmp_path)
    expected = forward(roomy := load(path), PROMPT[:200], roomy.new_state())
    runtime = load(path, kv_memory=3 * roomy.cost(32), context=32)
    pool, states = runtime.pool, [runtime.new_state() for _ in range(3)]
    for state in states:
        forward(runtime, PROMPT[500:510], state)
    slots = [state.slot.memory.data for state in states]
    for state in states:
        runtime.free(state)
    assert pool.free_blocks == pool.storage.blocks

    assert all(runtime.reserve(state, 1) for state in states)
    assert {id(state.slot.memory.data) for state in states} == set(map(id, slots))
    for state in states:
        runtime.free(state)
    length = min(200, (pool.size - runtime.cost(0)) // pool.block_bytes * 32)
    assert length > 3 * 32
    assert (forward(runtime, PROMPT[:length], states[0]) == expected[:length]).all()
