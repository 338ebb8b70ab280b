"""Vision encoders in a GGUF projector, against the safetensors that they were made from."""

import numpy as np
import pytest

import stoker
from stoker.models.footprint import estimate
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from tests.engine.driving import run_one
from tests.images.engines import engine_for, engine_request
from tests.images.samples import image, noise, user_message
from tests.images.test_prompts import input_processor_of
from tests.runtimes.forward import forward, load
from tests.runtimes.native.families.gguf_writer import write
from tests.runtimes.native.families.projector_writer import convert_projector, write_gguf_pair
from tests.runtimes.native.families.vision import seeded_tiles

SMALL = {"context": 256, "threads": 1, "runtime": "native"}
QUESTION = user_message("See ", image(noise((90, 60)), detail="low"), "Why?")


@pytest.mark.parametrize(
    "family", ["smolvlm", "gemma3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma4", "gemma4_moe", "gemma4_unified"]
)
def test_a_projector_gives_the_logprobs_of_its_source(family, folders, tmp_path):
    def answer(path):
        asked = engine_request(input_processor_of(path), QUESTION, max_tokens=2, temperature=0)
        return asked.images[0], run_one(engine_for(path), asked)

    (tiles, outcome), (source_tiles, source) = (
        answer(write_gguf_pair(folders[family], tmp_path)),
        answer(folders[family]),
    )
    assert (tiles.offsets, outcome.tokens) == (source_tiles.offsets, source.tokens)
    assert np.array_equal(tiles.pixels, source_tiles.pixels)
    np.testing.assert_allclose([one[1] for one in outcome.scores], [one[1] for one in source.scores], atol=0.005)


def test_the_library_finds_the_projector_and_takes_images(folders, tmp_path):
    with stoker.load(write_gguf_pair(folders["qwen3_vl"], tmp_path, "F16"), **SMALL) as model:
        session = model.session()
        first = session.chat(QUESTION, max_tokens=2).result()
        assert first.usage.prompt_tokens > 54
        assert session.chat(user_message("How?"), max_tokens=2).result().usage.cached_tokens >= 64


def test_a_projector_from_the_first_converters_has_its_mlp_names_swapped(folders, tmp_path):
    def swap(_, tensors):
        renamed = {name.replace("ffn_up", "?").replace("ffn_down", "ffn_up"): one for name, one in tensors.items()}
        tensors.clear()
        tensors.update({name.replace("?", "ffn_down"): one for name, one in renamed.items()})

    new, old = (
        write_gguf_pair(folders["gemma3"], tmp_path / "a"),
        write_gguf_pair(folders["gemma3"], tmp_path / "b", edit=swap),
    )
    assert np.array_equal(*(load(file, **SMALL).encode_tile(seeded_tiles(1, 56)[0]) for file in (new, old)))


def test_an_older_projector_of_smolvlm_still_cuts_an_image_into_tiles(folders, tmp_path):
    file = write_gguf_pair(
        folders["smolvlm"], tmp_path, edit=lambda keys, _: keys.pop("clip.vision.preproc_image_size")
    )
    (tiles,) = engine_request(input_processor_of(file), user_message(image(noise((80, 20))))).images
    assert len(tiles.offsets) == 4 + 1


def test_a_projector_counts_in_the_fingerprint_and_the_estimate_but_changes_no_text(folders, tmp_path):
    def facts():
        runtime = load(file, **SMALL)
        weights = estimate(open_checkpoint(file), EngineOptions(**SMALL)).weights
        return runtime.capabilities.fingerprint, weights, forward(runtime, [3, 4, 5]).tobytes()

    file = write_gguf_pair(folders["smolvlm"], tmp_path)
    found, projector = [facts()], open_checkpoint(file).projector
    exact = load(file, **SMALL).encode_tile(tile := seeded_tiles(1, 64)[0])
    write(projector, *convert_projector(folders["smolvlm"]), "Q8_0")
    found.append(facts())
    assert 0 < np.abs(load(file, **SMALL).encode_tile(tile) - exact).mean() < 0.03 * exact.std()
    projector.unlink()
    fingerprints, weights, logits = zip(*found, facts(), strict=True)
    assert (len(set(fingerprints)), len(set(logits))) == (3, 1)
    assert weights[0] > weights[1] > weights[2]


def _without(prefix):
    return lambda _, tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"clip.projector_type": "pixtral"}, "'pixtral', and this architecture takes qwen3vl_merger"),
        ({"clip.vision.projection_dim": 2048}, "2048 dimensions"),
        ({"clip.vision.block_count": 1 << 30}, "block_count"),
        ({"clip.vision.patch_size": 0}, "patch_size"),
        ({"clip.vision.image_mean": "grey"}, "image_mean"),
        (_without("v.deepstack"), "0 deepstack layers"),
        (_without("mm.2"), "linear_fc2.weight is missing"),
        (lambda _, tensors: tensors.update({"v.class_embd": np.ones(4, np.float32)}), "v.class_embd"),
        (None, "truncated"),
    ],
)
def test_an_unusable_projector_is_named_and_the_text_model_still_runs(folders, tmp_path, caplog, edit, named):
    change = (lambda metadata, _: metadata.update(edit)) if isinstance(edit, dict) else edit
    file = write_gguf_pair(folders["qwen3_vl"], tmp_path, edit=change)
    if edit is None:
        projector = open_checkpoint(file).projector
        projector.write_bytes(projector.read_bytes()[:-100])
    runtime = load(file, **SMALL)
    assert runtime.capabilities.vision is None
    assert named in caplog.text
    assert "mmproj-tiny" in caplog.text
    assert np.isfinite(forward(runtime, [3, 4])).all()
