"""Nothing is computed from damaged packed weights, or from the caches of a file that has been replaced."""

import logging
import os
import shutil

import numpy as np
import pytest

import stoker
from stoker import block_files
from stoker.engine.engine import Engine
from stoker.engine.kv_cache.disk import DiskCache
from stoker.errors import EngineError, ModelError
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from stoker.runtimes.fingerprint import fingerprint
from stoker.runtimes.loading import load_pooler
from stoker.runtimes.native.weights import plan
from tests.checkpoints import write_gguf, write_tiny
from tests.engine.driving import request, run_one, wait_for_writes
from tests.runtimes.forward import forward, load
from tests.runtimes.native.families.pooling import inputs_of, write_pooler
from tests.runtimes.native.families.tiny import write_family
from tests.runtimes.native.families.vision import seeded_tiles, write_smolvlm
from tests.servers import write_long_model

pytestmark = pytest.mark.usefixtures("home")
SMALL = {"threads": 1, "kv_memory": 1 << 22}
REQUEST = request("a", range(3, 40), 2)
(TILE,) = seeded_tiles(1, 64)


def text_model(path, **options):
    runtime = load(path, **SMALL, **options)
    return lambda: forward(runtime, [3, 4])


def vision_encoder(path):
    runtime = load(path, **SMALL)
    return lambda: runtime.encode_tile(TILE)


def pooler(path):
    model = load_pooler(open_checkpoint(path), EngineOptions(threads=1))
    return lambda: model.pool(inputs_of("bert_mean")[:2])


# Each kind has a function that writes it, and one that loads it and returns a function that runs it.
KINDS = {
    "safetensors": (write_tiny, text_model),
    "gguf": (lambda folder: write_gguf(write_tiny(folder), folder / "tiny.gguf"), text_model),
    "mtp": (lambda folder: write_family("qwen3_5", folder), lambda path: text_model(path, speculate="mtp")),
    "vision": (write_smolvlm, vision_encoder),
    "pooling": (lambda folder: write_pooler("bert_mean", folder), pooler),
}


def packs(home):
    return sorted(home.glob("cache/weights/*.pack"))


def flip_bit(file, position, *, keep_time=True):
    status = file.stat()
    with file.open("r+b") as stream:
        (byte,) = os.pread(stream.fileno(), 1, position % status.st_size)
        os.pwrite(stream.fileno(), bytes([byte ^ 1]), position % status.st_size)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns + (not keep_time) * 10**9))


def change_weights(folder, name="model.layers.0.self_attn.v_proj.weight"):
    """Keeps the file's size, inode and modification time."""
    (tensor,) = [one for key, one in open_checkpoint(folder).tensors.items() if key.endswith(name)]
    flip_bit(tensor.file, tensor.offset + 3)


def run_with_disk_cache(path):
    runtime = load(path, **SMALL)
    disk = DiskCache(runtime.capabilities.fingerprint, 1 << 20)
    outcome = run_one(Engine(runtime, frozenset(), disk=disk), REQUEST)
    wait_for_writes(disk)
    return outcome


@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_bit_is_logged_and_the_weights_are_packed_again(tmp_path, home, caplog, kind):
    write, start = KINDS[kind]
    expected = start(path := write(tmp_path / "model"))()
    intact = {file: file.read_bytes() for file in packs(home)}
    for position in (0, 20_000, -17, -1):
        caplog.clear()
        for file in intact:
            flip_bit(file, position)
        np.testing.assert_array_equal(start(path)(), expected)
        assert {file: file.read_bytes() for file in packs(home)} == intact
        warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
        assert [any(str(file) in one and "damaged" in one for one in warnings) for file in intact] == [True] * len(
            intact
        )


def test_another_models_pack_is_not_taken_for_this_ones(tmp_path, home):
    expected = text_model(write_tiny(tmp_path / "a"))()
    (own,) = packs(home)
    text_model(write_tiny(tmp_path / "b", edit=lambda tensors: tensors["lm_head.weight"].__imul__(2)))
    (other,) = set(packs(home)) - {own}
    shutil.copy(other, own)
    np.testing.assert_array_equal(text_model(tmp_path / "a")(), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_pack_that_is_overwritten_in_use_gives_no_result(tmp_path, home, kind):
    write, start = KINDS[kind]
    run = start(write(tmp_path / "model"))
    run()
    for file in packs(home):
        flip_bit(file, 0, keep_time=False)
    with pytest.raises(EngineError, match="overwritten"):
        run()


@pytest.mark.slow
def test_a_reply_is_exact_if_the_packs_of_its_model_and_draft_model_are_overwritten(tmp_path, home):
    path, draft = write_long_model(tmp_path / "model"), write_long_model(tmp_path / "draft")
    with stoker.load(path, speculate=f"draft:{draft}", threads=1, context=512) as model:

        def tokens(salt):
            return model.complete(list(range(3, 80)), max_tokens=20, seed=1, cache_salt=salt).result().token_ids

        expected = tokens("a")
        intact = {file: file.read_bytes() for file in packs(home)}
        assert len(intact) == 2
        for file, contents in intact.items():
            with file.open("r+b") as stream:
                stream.write(bytes(len(contents) // 2))
        assert tokens("b") == tokens("b") == expected
        assert {file: file.read_bytes() for file in packs(home)} == intact


def test_a_pack_may_be_deleted_or_packed_again_while_it_is_in_use(tmp_path, home):
    run = text_model(write_tiny(tmp_path))
    expected = run()
    packs(home)[0].unlink()
    np.testing.assert_array_equal(run(), expected)
    text_model(tmp_path)
    np.testing.assert_array_equal(run(), expected)


def test_a_changed_file_of_equal_size_and_time_gets_neither_the_old_pack_nor_the_old_kv(tmp_path, home):
    path = write_tiny(tmp_path / "model")
    old = run_with_disk_cache(path)
    other_runtime = fingerprint("llamacpp", files=[path / "model.safetensors"])
    change_weights(path)
    new = run_with_disk_cache(path)
    assert (new.cached, len(packs(home))) == (0, 1)
    assert old != new == run_with_disk_cache(shutil.copytree(path, tmp_path / "copy"))
    assert fingerprint("llamacpp", files=[path / "model.safetensors"]) != other_runtime


def test_a_shard_that_holds_no_matrix_is_part_of_the_fingerprint(tmp_path):
    before = load(write_tiny(tmp_path, shards=21), **SMALL).capabilities.fingerprint
    change_weights(tmp_path, "layers.0.input_layernorm.weight")
    assert load(tmp_path, **SMALL).capabilities.fingerprint != before


def test_a_file_that_is_only_touched_keeps_its_caches(tmp_path, home):
    run_with_disk_cache(path := write_tiny(tmp_path / "model"))
    before = [(file, file.stat().st_mtime_ns) for file in packs(home)]
    (path / "model.safetensors").touch()
    assert run_with_disk_cache(path).cached == 32
    assert [(file, file.stat().st_mtime_ns) for file in packs(home)] == before


@pytest.mark.parametrize("packed_before", [False, True])
def test_the_first_image_does_not_mix_in_weights_that_changed_after_the_start(tmp_path, home, packed_before):
    write_smolvlm(path := tmp_path / "model")
    if packed_before:
        vision_encoder(path)()
    run = vision_encoder(path)
    change_weights(path, "post_layernorm.weight")
    with pytest.raises(ModelError, match="has changed"):
        run()
    assert len(packs(home)) == 1 + packed_before


def test_the_caches_of_an_earlier_format_are_not_read_but_are_still_removed(tmp_path, home, monkeypatch):
    path = write_tiny(tmp_path / "model")
    with monkeypatch.context() as earlier:
        earlier.setattr(plan, "FORMAT_VERSION", 1)
        run_with_disk_cache(path)
    (old_pack,), (old_block,) = packs(home), block_files.root_folder().glob("*/*")
    contents = b"STOKKV01" + old_block.read_bytes()[8:]
    old_block.write_bytes(contents)
    assert (run_with_disk_cache(path).cached, old_pack.exists(), old_block.exists()) == (0, False, True)
    block_files.erase_beyond(REQUEST.prompt_ids, 0)
    assert not old_block.exists()
    old_block.write_bytes(contents)
    wait_for_writes(DiskCache("m" * 32, 1))
    assert not old_block.exists()
