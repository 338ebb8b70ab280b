"""Input embeddings, hidden states and vision encoders, against fp32 transformers."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from stoker.models.hub.locate import locate
from stoker.runtimes.base import InputEmbeds, Span, Vision
from tests.runtimes.forward import forward, load
from tests.runtimes.native.families import encoder_oracle as oracle
from tests.runtimes.native.families.oracle import recorded
from tests.runtimes.native.families.test_logits import EXACT_WEIGHTS
from tests.runtimes.native.families.tiny import FAMILIES, write_family
from tests.runtimes.native.families.vision import WRITERS, write_gemma3, write_smolvlm

expected = dict(np.load(oracle.EXPECTED))
SMALL = {"weights": "bf16", "context": 512, "kv_memory": 1 << 24, "threads": 1}


def span_of(state, tokens, input_embeds, start, end):
    """Returns the span, with the parts of the input embeddings that lie in it."""
    parts = [
        InputEmbeds(max(first - start, 0), rows[max(start - first, 0) : end - first], bidirectional)
        for first, rows, bidirectional in input_embeds
        if first < end and first + len(rows) > start
    ]
    return Span(state, tokens[start:end], end - start, input_embeds=parts)


def run(runtime, tokens, input_embeds, ends, *, state=None, start=0, batched=False):
    """Returns the logits and hidden states. If `batched`, another sequence with embeddings precedes each span."""
    state, logits, hidden = state or runtime.new_state(), [], []
    for end in ends:
        other = runtime.new_state()
        assert runtime.reserve(state, end)
        assert runtime.reserve(other, 9)
        noise = [InputEmbeds(2, np.ones((5, runtime.capabilities.hidden_size), np.float32), True)]
        spans = [Span(other, tokens[:9], 1, input_embeds=noise)] * batched + [
            span_of(state, tokens, input_embeds, start, end)
        ]
        logits.append(runtime.step(spans)[int(batched) :].copy())
        hidden.append(runtime.hidden_states()[int(batched) :].copy())
        runtime.free(other)
        start = end
    return np.concatenate(logits), np.concatenate(hidden)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gemma4"])
def test_input_embeds_and_hidden_states_are_those_of_transformers_in_any_chunks(tmp_path, family):
    short = {"context": 128} if family == "phi3" else {}  # transformers takes the short factors for so few tokens
    runtime = load(write_family(family, tmp_path), **SMALL | short)
    input_embeds = [InputEmbeds(oracle.EMBEDS_AT, oracle.seeded_embeds(runtime.capabilities.hidden_size))]
    logits, hidden = run(runtime, oracle.EMBEDS_TOKENS, input_embeds, [60])
    found = hidden[oracle.EMBEDS_POSITIONS, : oracle.COLUMNS]
    assert np.abs(found - recorded(family)["inserts"]).mean() < EXACT_WEIGHTS
    chunked = run(runtime, oracle.EMBEDS_TOKENS, input_embeds, [21, 22, 34, 60], batched=True)
    assert np.array_equal(chunked[0], logits)
    assert np.array_equal(chunked[1], hidden)


def test_per_layer_embeddings_rule_out_input_embeds(tmp_path):
    assert load(write_family("gemma4", tmp_path), **SMALL).capabilities.hidden_size == 0


def test_hidden_states_follow_the_logit_rows_and_survive_an_mtp_draft(tmp_path):
    runtime, tokens = load(write_family("qwen3_5", tmp_path), **SMALL), oracle.EMBEDS_TOKENS
    _, hidden = run(runtime, tokens, [], [60])
    state = runtime.new_state()
    assert runtime.reserve(state, 62)
    runtime.step([Span(state, tokens, 2)])
    runtime.predict([state], [5], 0)
    assert np.array_equal(runtime.hidden_states(), hidden[-2:])


def image_embeds(runtime, tiles):
    bidirectional = runtime.capabilities.vision.bidirectional
    return [
        InputEmbeds(at, runtime.encode_tile(tile), bidirectional)
        for at, tile in zip(oracle.TILES_AT, tiles, strict=True)
    ]


def image_error(runtime, family, input_embeds):
    logits, _ = run(runtime, oracle.image_prompt(family)[0], input_embeds, [200, 300])
    return np.abs(logits[oracle.IMAGE_POSITIONS, : oracle.COLUMNS] - expected[f"{family}.logits"]).mean()


@pytest.mark.parametrize("family", WRITERS)
def test_a_prompt_with_images_has_the_logits_of_transformers(tmp_path, family):
    (side, count, _), (_, tiles) = oracle.TILES[family], oracle.image_prompt(family)
    runtime = load(path := WRITERS[family](tmp_path), **SMALL)
    assert runtime.capabilities.vision == Vision(
        tile_shape=(3, side, side), tile_tokens=count, bidirectional=family == "gemma3"
    )
    input_embeds = image_embeds(runtime, tiles)
    np.testing.assert_allclose(input_embeds[0].rows[:, : oracle.COLUMNS], expected[f"{family}.rows"][:count], atol=0.01)
    assert image_error(runtime, family, input_embeds) < EXACT_WEIGHTS
    other_mask = [embeds._replace(bidirectional=not embeds.bidirectional) for embeds in input_embeds]
    assert image_error(runtime, family, other_mask) > 10 * EXACT_WEIGHTS
    assert np.array_equal(load(path, **SMALL | {"threads": 3}).encode_tile(tiles[0]), input_embeds[0].rows)

    rounded = load(path, **SMALL | {"weights": None})
    assert image_error(rounded, family, image_embeds(rounded, tiles)) < 0.2


@pytest.mark.parametrize("window", [40, 512])
def test_bidirectional_tiles_give_the_same_bits_in_any_chunks(tmp_path, window):
    text = json.loads((write_gemma3(tmp_path) / "config.json").read_text())["text_config"] | {"sliding_window": window}
    runtime, (tokens, tiles) = load(write_gemma3(tmp_path, text_config=text), **SMALL), oracle.image_prompt("gemma3")
    input_embeds, state = image_embeds(runtime, tiles), runtime.new_state()
    logits, _ = run(runtime, tokens, input_embeds, [200, 300], state=state)
    assert np.array_equal(run(runtime, tokens, input_embeds, [5, 54, 55, 244, 294, 300], batched=True)[0], logits)
    assert runtime.capabilities.can_truncate == (window == 512)
    for start in (256, 290) if runtime.capabilities.can_truncate else ():  # as after a hit in the prefix cache
        resumed, _ = run(runtime, tokens, input_embeds, [300], state=runtime.share(state, start), start=start)
        assert np.array_equal(resumed, logits[start:])


def test_the_vision_encoder_is_packed_for_the_first_image(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "home"))
    runtime = load(write_gemma3(tmp_path), **SMALL)
    forward(runtime, [3, 4])
    assert len(list(tmp_path.rglob("*.pack"))) == 1
    runtime.encode_tile(oracle.image_prompt("gemma3")[1][0])
    assert len(list(tmp_path.rglob("*.pack"))) == 2


def test_the_fingerprint_covers_a_vision_encoder_in_a_file_of_its_own(tmp_path):
    tensors = load_file(write_smolvlm(tmp_path) / "model.safetensors")
    files = {
        name: "vision.safetensors" if "vision" in name or "connector" in name else "text.safetensors"
        for name in tensors
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    before = load(tmp_path, **SMALL).capabilities
    assert load(tmp_path, **SMALL).capabilities == before
    vision = tmp_path / "vision.safetensors"
    save_file({name: -values for name, values in load_file(vision).items()}, vision)
    after = load(tmp_path, **SMALL).capabilities
    assert after.fingerprint != before.fingerprint
    assert replace(after, fingerprint=before.fingerprint) == before


def test_the_names_that_transformers_now_saves_and_smolvlm2(tmp_path):
    def rename(tensors):
        for name in list(tensors):
            tensors["model." + name.replace(".vision_model", "").replace("model.model", "model")] = tensors.pop(name)

    for family, path in [
        ("gemma3", write_gemma3(tmp_path / "a", edit=rename)),
        ("smolvlm", write_smolvlm(tmp_path / "b", model_type="smolvlm")),
    ]:
        runtime = load(path, **SMALL)
        assert image_error(runtime, family, image_embeds(runtime, oracle.image_prompt(family)[1])) < EXACT_WEIGHTS


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"scale_factor": 3}, "squares of 3"),
        ({"vision_config": {"hidden_act": "quick_gelu"}}, "hidden_act"),
        ({"edit": lambda tensors: tensors.add("model.connector.gate", 3, 1)}, "connector.gate"),
    ],
)
def test_an_unsupported_vision_encoder_is_named_and_the_text_model_still_runs(tmp_path, caplog, changes, named):
    runtime = load(write_smolvlm(tmp_path, **changes), **SMALL)
    assert runtime.capabilities.vision is None
    assert named in caplog.text
    assert np.isfinite(forward(runtime, [3, 4])).all()


@pytest.mark.slow
def test_the_real_vision_encoder_of_smolvlm_at_the_default_weights():
    found = load(locate(oracle.REAL_VISION_MODEL).path).encode_tile(oracle.drawn_tile())[::4]
    rows = expected[oracle.REAL_VISION_MODEL.replace("/", "--")].astype(np.float32)
    assert ((found * rows).sum(axis=1) / np.linalg.norm(found, axis=1) / np.linalg.norm(rows, axis=1)).min() > 0.998
