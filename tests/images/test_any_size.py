"""The models that take an image of any shape: from messages to logprobs, against transformers."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from stoker.engine import multimodal
from stoker.engine.multimodal import PlaceholderRange, mrope_positions, normalized
from stoker.models.footprint import estimate
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from stoker.request_warnings import collect_warnings
from stoker.runtimes.base import InputEmbeds, Span
from stoker.wire.requests import from_message
from stoker.wire.tensors import Tensor
from tests.engine.driving import Outcome, request, resumed, run, run_one, with_free_drafts
from tests.images import samples
from tests.images.engines import engine_for, engine_request
from tests.images.samples import image, noise, saved, user_message
from tests.images.test_prompts import input_processor_of, refusal, sent
from tests.runtimes.forward import forward, load
from tests.runtimes.native.families.vision_any_size import WRITERS

expected = dict(np.load(samples.EXPECTED_ANY_SIZE))


@pytest.mark.parametrize("family", samples.ANY_SIZE_PROCESSORS)
def test_ids_and_pixels_are_those_of_transformers(family, folders):
    input_processor = input_processor_of(folders[family])
    for size in samples.SIZES:
        found = engine_request(input_processor, user_message(image(saved(noise(size), compress_level=0)), "Why?"))
        (tiles,) = found.images
        tile = normalized(tiles.pixels[0], tiles.levels)
        assert found.prompt_ids == expected[f"{family}.{size}.ids"].tolist()
        assert list(tile.shape) == expected[f"{family}.{size}.shape"].tolist()
        np.testing.assert_allclose(samples.some_pixels(tile), expected[f"{family}.{size}.pixels"], atol=1e-6)


@pytest.mark.parametrize("family", WRITERS)
def test_embeddings_and_logprobs_are_those_of_transformers(family, folders):
    engine = engine_for(folders[family])
    asked = engine_request(input_processor_of(folders[family]), samples.conversation(), max_tokens=3, temperature=0)
    assert asked.prompt_ids == expected[f"{family}.ids"].tolist()
    rows = engine.scheduler.runtime.encode_tile(normalized(asked.images[0].pixels[0], asked.images[0].levels))
    np.testing.assert_allclose(rows[::7, ::5], expected[f"{family}.rows"], atol=0.01)
    outcome = run_one(engine, asked)
    assert outcome.tokens == expected[f"{family}.tokens"].tolist()
    for (_, values, ids), reference in zip(outcome.scores, expected[f"{family}.logprobs"], strict=True):
        assert np.abs(values - reference[ids]).mean() < 0.003


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma4", "gemma4_unified"])
def test_chunks_caches_neighbours_drafts_preemption_and_resuming_change_no_bit(family, folders):
    # Gemma's second image has 280 tokens, which is more than a step has otherwise.
    messages = user_message(
        "See ", image(noise((90, 60)), detail="low"), " and ", image(noise((140, 200))), "Why? " * 8
    )
    asked = engine_request(input_processor_of(folders[family]), messages, max_tokens=12)
    engine = engine_for(folders[family], weights="q8")
    whole = run_one(engine, asked)
    warm = run_one(engine, asked)
    assert (warm, warm.cached > 96) == (whole, True)

    engine.flush()
    rest = run_one(engine, resumed(asked, whole.tokens[:5]))  # as after a crash
    assert (rest.tokens, rest.scores) == (whole.tokens[5:], whole.scores[5:])

    engine.flush()
    outcome, outputs = Outcome(), engine.add(asked)
    while not engine.live[asked.rid].tokens[len(asked.prompt_ids) + 3 :]:
        outputs += engine.step()
    engine.scheduler._preempt(engine.live[asked.rid])
    while not engine.idle:
        outputs += engine.step()
    for output in outputs:
        outcome.add(output)
    assert outcome == whole

    engine = engine_for(folders[family], weights="q8", threads=2, speculate="mtp" if family == "qwen3_5" else "lookup")
    with_free_drafts(engine._speculator)
    text = request("text", [5, 6, 7] * 9, 30, ignore_eos=True)
    alone = run_one(engine, text)
    engine.scheduler.step_tokens = 13
    together = run(engine, [text, asked])
    assert (together[asked.rid], together["text"]) == (whole, alone)


def test_a_tile_that_is_too_large_for_the_cache_is_encoded_once_for_all_its_chunks(folders, monkeypatch):
    monkeypatch.setattr(multimodal, "_MAX_CACHED_BYTES", 1)
    engine, input_processor = engine_for(folders["qwen3_vl"]), input_processor_of(folders["qwen3_vl"])
    engine.scheduler.step_tokens = 8
    run(engine, [engine_request(input_processor, user_message(image(noise(seed=n))), max_tokens=2) for n in range(2)])
    assert engine.state().viewed_tiles == 2
    assert not engine._encoder_cache._in_use


def test_positions_count_rows_and_columns_and_then_continue_from_the_longer_side():
    ranges = [PlaceholderRange(1, 7, 0, None, 0, columns=3), PlaceholderRange(8, 10, 0, None, 0, columns=1)]
    first = [[1, row, column] for row in (1, 2) for column in (1, 2, 3)]
    whole = [[0] * 3, *first, [4] * 3, [5, 5, 5], [5, 6, 5], [7] * 3, [8] * 3]
    assert mrope_positions(ranges, 0, 1) is None
    for end in range(2, 13):
        assert all(mrope_positions(ranges, start, end).tolist() == whole[start:end] for start in range(end))


def test_an_mtp_head_continues_from_the_shifted_position(folders):
    def draft(shift):
        positions = (np.arange(20, dtype=np.int32) + shift)[:, None].repeat(3, 1)
        state = runtime.new_state()
        assert runtime.reserve(state, 22)
        runtime.step([Span(state, list(range(20)), 1, positions=positions)])
        return runtime.predict([state], [5], 0).copy()

    runtime = load(folders["qwen3_5"], weights="bf16", context=512, threads=1, speculate="mtp")
    np.testing.assert_allclose(draft(100), draft(0), atol=0.02)  # RoPE sees only the differences of positions.


def test_text_and_client_embeddings_get_no_deepstack(folders, tmp_path):
    text_only = WRITERS["qwen3_vl"](
        tmp_path, edit=lambda one: [one.pop(name) for name in list(one) if "visual" in name]
    )
    logits = []
    for runtime in (load(path, context=64, threads=1) for path in (folders["qwen3_vl"], text_only)):
        state = runtime.new_state()
        assert runtime.reserve(state, 9)
        rows = InputEmbeds(2, np.ones((3, runtime.capabilities.hidden_size), np.float32))
        logits.append(runtime.step([Span(state, list(range(9)), 9, input_embeds=[rows])]).copy())
    assert np.array_equal(*logits)


def test_the_estimate_counts_the_room_for_a_bidirectional_image(folders):
    options = {"context": 1024, "threads": 1}
    footprint = estimate(open_checkpoint(folders["gemma4_moe"]), EngineOptions(**options))
    assert footprint.kv_bytes(64) == load(folders["gemma4_moe"], **options).cost(64)


def test_a_large_image_is_scaled_down_with_a_warning_and_a_thin_one_is_refused(tmp_path):
    file = WRITERS["qwen3_vl"](tmp_path) / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_pixels": 1 << 24}))
    input_processor = input_processor_of(tmp_path)

    def tokens_and_warnings(size, **fields):
        with collect_warnings() as warnings:
            (tiles,) = engine_request(input_processor, user_message(image(noise(size), **fields))).images
        return tiles.pixels[0, 0].size // 64, [(warning.code, warning.param) for warning in warnings]

    assert tokens_and_warnings((512, 256)) == (2048, [])
    assert tokens_and_warnings((600, 300)) == (2048, [("lowered_value", "messages[0].content[0]")])
    assert tokens_and_warnings((512, 512), detail="low") == (256, [])
    assert refusal(input_processor, user_message(image(noise((603, 3))))).code == "invalid_image"


def test_a_processor_that_gives_more_tokens_than_the_config_allows_is_named(tmp_path):
    file = WRITERS["gemma4_moe"](tmp_path) / "processor_config.json"
    file.write_text(file.read_text().replace('"max_soft_tokens": 280', '"max_soft_tokens": 560'))
    error = refusal(input_processor_of(tmp_path), user_message(image(noise((50, 50)))))
    assert (error.param, "529 tokens, but its config allows 280" in str(error)) == ("messages[0].content[0]", True)


def test_the_engine_checks_a_tile_and_tells_shapes_of_the_same_bytes_apart(folders):
    engine = engine_for(folders["qwen3_vl"])
    message = sent(input_processor_of(folders["qwen3_vl"]), user_message(image(noise((32, 16)))))
    (item,) = message.multimodal_inputs.mm_items
    item.hash = None
    wide = from_message(message)
    item.feature = Tensor("uint8", [1, 3, 32, 16], item.feature.data)
    assert from_message(message).images[0].hash != wide.images[0].hash
    for shape in [(1, 3, 4, 128), (1, 3, 16, 16), (1, 3, 8, 8 * 2049), (1, 1, 16, 32), (16, 32)]:
        bad = replace(wide, images=[wide.images[0]._replace(pixels=np.zeros(shape, np.uint8))])
        assert run_one(engine, bad).finish["type"] == "abort"


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("qwen3_vl", {"deepstack_visual_indexes": [1, 7]}, "deepstack_visual_indexes"),
        ("qwen3_vl", {"num_position_embeddings": 35}, "a square"),
        ("qwen3_vl", {"num_heads": 16}, "multiple of 4"),
        ("gemma4", {"use_clipped_linears": False}, "input_max"),
        ("gemma4", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type"),
    ],
)
def test_an_unsupported_encoder_is_named_and_the_text_model_still_runs(tmp_path, caplog, family, changes, named):
    runtime = load(WRITERS[family](tmp_path, **changes), context=64, threads=1)
    assert runtime.capabilities.vision is None
    assert named in caplog.text
    assert np.isfinite(forward(runtime, [3, 4])).all()
