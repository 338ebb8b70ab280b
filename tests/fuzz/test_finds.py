"""Each fault that fuzzing found, with the result that it should have. These tests do not need atheris."""

import io
import json
import struct
import tracemalloc

import msgspec
import pytest

from stoker.engine.kv_cache import transfer
from stoker.errors import ModelError
from stoker.models.reader import open_checkpoint, summarize
from stoker.options import EngineOptions
from stoker.wire.messages import Load, Row, to_batch, to_rows
from stoker.wire.outputs import UNDECODABLE, from_row
from tests.checkpoints import write_gguf, write_tiny
from tests.fuzz import caches
from tests.fuzz.model_files import GENAI, write_sparse
from tests.fuzz.targets import TARGETS

pytestmark = pytest.mark.usefixtures("home")
HUGE = 10**8
UINT8, STRING, ARRAY = 0, 8, 9


def refusal(path):
    """Also checks that refusing takes little memory."""
    tracemalloc.start()
    try:
        with pytest.raises(ModelError) as caught:
            open_checkpoint(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    return str(caught.value)


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_passes_its_seeds(tmp_path, name):
    target = TARGETS[name](tmp_path)
    assert target.seeds
    for seed in target.seeds:
        target.check(seed)


@pytest.mark.parametrize(
    ("tensors", "keys", "layout", "values"),
    [
        pytest.param(HUGE, 0, "", (), id="tensors"),
        pytest.param(0, HUGE, "", (), id="keys"),
        pytest.param(1, 0, "QI", (0, HUGE), id="dimensions"),
        pytest.param(0, 1, "Q", (10 * HUGE,), id="bytes in a string"),
        pytest.param(0, 1, "QIIQ", (0, ARRAY, UINT8, HUGE), id="numbers"),
        pytest.param(0, 1, "QIIQ", (0, ARRAY, STRING, HUGE), id="strings"),
        pytest.param(0, 1, "QIIQ", (0, ARRAY, ARRAY, HUGE), id="arrays"),
    ],
)
def test_a_huge_gguf_count_that_lies_within_the_file(tmp_path, tensors, keys, layout, values):
    write_sparse(file := tmp_path / "a.gguf", struct.pack(f"<4sIQQ{layout}", b"GGUF", 3, tensors, keys, *values), b"")
    assert "damaged inside its header" in refusal(file)


def test_a_gguf_sampling_default_out_of_range_is_ignored_with_a_warning(tmp_path, caplog):
    def edit(writer):
        writer.add_float32("general.sampling.temp", float("inf"))
        writer.add_int32("general.sampling.top_k", 5)

    file = write_gguf(write_tiny(tmp_path), tmp_path / "a.gguf", edit=edit)
    assert open_checkpoint(file).sampling_defaults == {"top_k": 5}
    assert "general.sampling.temp is ignored" in caplog.text


def test_a_huge_safetensors_header_that_lies_within_the_file(tmp_path):
    write_sparse(write_tiny(tmp_path) / "model.safetensors", struct.pack("<Q", 10 * HUGE))
    assert "not a safetensors file" in refusal(tmp_path)


@pytest.mark.parametrize(
    "change", [{"dtype": "F16"}, {"data_offsets": [4, 8]}, {"shape": [2**62] * 300}, {"shape": [0, 10**400]}]
)
def test_a_safetensors_entry_that_contradicts_itself(tmp_path, change):
    header = json.dumps({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | change}).encode()
    write_sparse(write_tiny(tmp_path) / "model.safetensors", struct.pack("<Q", len(header)) + header)
    assert "damaged header" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("model.safetensors.index.json", {"weight_map": {}}, "weight_map"),
        ("model.safetensors.index.json", {"weight_map": {"a": "\0"}}, "weight_map"),
        ("model.safetensors.index.json", {"weight_map": {"a": "\ud800"}}, "is missing"),
        ("genai_config.json", {"model": GENAI["model"] | {"decoder": {"filename": "\0"}}}, "filename"),
    ],
)
def test_a_config_that_names_no_possible_file(tmp_path, file, content, named):
    (write_tiny(tmp_path) / "model.safetensors").unlink()
    (tmp_path / file).write_text(json.dumps(content))
    assert named in refusal(tmp_path)


def test_half_of_a_surrogate_pair_in_a_config(tmp_path):
    assert summarize(write_tiny(tmp_path, model_type="a\ud800"), EngineOptions()).family == "a?"


def test_a_transferred_block_with_another_kind_or_key():
    first, second = b"a" * 32, b"b" * 32
    record = transfer.record_header("m" * 32, first, False, b"data") + b"data"
    for key, damaged in [(first, b"\1" + record[1:]), (second, record.replace(first, second))]:
        with pytest.raises(ValueError, match="damaged"):
            transfer.read_block(io.BytesIO(damaged), "m" * 32, key, 1000, lambda: False)


@pytest.mark.parametrize("model", caches.KV_MODELS)
def test_a_malformed_kv_block_with_a_right_checksum_is_computed_again(tmp_path, model):
    block = caches.StoredBlock(tmp_path, model)
    start, end = block.data[: block.snapshot_start], block.data[block.snapshot_start + 8 :]
    malformed = [b"", start, block.data[:-1], block.data + b"\0"]
    malformed += [start + struct.pack("<q", committed_len) + end for committed_len in (-1, 0, 33) if start]
    for data in malformed:
        outcome = block.run_with(block.with_header(data))
        assert (outcome, outcome.cached) == (block.expected, 0)
    assert block.run_with(block.contents).cached == 32


def test_finish_details_of_the_wrong_type_are_dropped():
    details = {"status_code": 400} | dict.fromkeys(["matched", "message", "param", "code"], ("a",))
    output = from_row(Row(rid="a", finish_reason="abort", finish_details=details))
    assert (output.matched, output.failure) == (None, ("The engine dropped the request", "refusal", None, None))


@pytest.mark.parametrize(
    "columns",
    [
        {"token_ids": [1, 2]},
        {"top_ids": [[1, 2]], "top_logprobs": [[0.0]]},
        {"top_ids": [[-1]], "top_logprobs": [[0.0]]},
        {"prompt_logprobs": [0.0], "prompt_top_ids": [[1]]},
    ],
)
def test_uneven_logprobs_abort_their_request(columns):
    assert from_row(Row(**{"rid": "a", "token_ids": [1], "logprobs": [0.0]} | columns)).failure.message == UNDECODABLE


def test_a_batch_without_ids():
    with pytest.raises(ValueError, match="ids"):
        to_rows(msgspec.structs.replace(to_batch([Row(rid="a")], Load()), rids=[]))
