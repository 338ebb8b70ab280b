"""Images and input embeddings in a prompt, on tiny models."""

import numpy as np
import pytest
from msgspec.structs import replace

from stoker.wire.messages import MediaItem, MultimodalInputs
from stoker.wire.requests import from_message
from stoker.wire.tensors import Tensor
from tests.engine.driving import request, run_one
from tests.runtimes.native.families.vision import write_gemma3, write_smolvlm
from tests.wire.frontend import message
from tests.wire.test_absurd_messages import engine_of


@pytest.fixture(scope="module", params=[write_smolvlm, write_gemma3])
def path(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("vision"))


@pytest.fixture
def engine(path):
    return engine_of(path, speculate="off", disk_cache=0, kv_memory=1 << 24)


def with_image(engine, seed, first=30):
    """Returns a request whose tile crosses the end of the first KV block. The image has no hash."""
    vision = engine.scheduler.runtime.capabilities.vision
    pixels = np.random.default_rng(seed).standard_normal((1, *vision.tile_shape), np.float32)
    sent = message("a", [5] * first + [1_000_001] * vision.tile_tokens + [6] * 40)
    item = MediaItem(modality=1, offsets=[(first, first + vision.tile_tokens - 1)], feature=Tensor.of(pixels))
    return from_message(replace(sent, multimodal_inputs=MultimodalInputs(mm_items=[item])))


def test_the_cache_identifies_an_image_by_its_pixels(engine):
    first, other, again = (run_one(engine, with_image(engine, seed)) for seed in (1, 2, 1))
    assert (again, other.cached, engine.state().viewed_tiles) == (first, 0, 2)
    assert again.cached >= 64
    assert other.scores != first.scores


def test_small_steps_split_no_bidirectional_tile_and_change_no_bit(engine):
    whole = run_one(engine, with_image(engine, 1))
    engine.flush()
    engine.scheduler.step_tokens = 3
    assert run_one(engine, with_image(engine, 1)) == whole
    assert engine.state().viewed_tiles == 2


@pytest.mark.parametrize("path", [write_smolvlm], indirect=True)  # Gemma has no snapshot where they diverge.
def test_embeddings_with_a_common_prefix_share_their_blocks(engine):
    rows = np.random.default_rng(0).standard_normal((70, engine.scheduler.runtime.capabilities.hidden_size))
    edited = np.concatenate([rows[:40], -rows[40:]])
    first, second = (replace(request("a", []), input_embeds=given.tolist()) for given in (rows, edited))
    cold = run_one(engine, second)
    engine.flush()
    assert run_one(engine, first) != cold
    warm = run_one(engine, second)
    assert (warm, warm.cached) == (cold, 32)
