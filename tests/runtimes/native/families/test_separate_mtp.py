"""Drafting with an MTP head that is stored apart from its model."""

import numpy as np
import pytest

from stoker.engine.speculation.loading import load_with_speculator, total_kv_memory
from stoker.errors import ModelError
from stoker.models.draft_choice import find_draft_model
from stoker.models.footprint import estimate
from stoker.models.reader import open_checkpoint
from stoker.models.runnable import check_runnable
from stoker.options import EngineOptions
from stoker.runtimes.base import Span
from tests.engine.driving import request, run_one
from tests.runtimes.forward import load
from tests.runtimes.native.families.assistant import DEPTH, EXPECTED, KNOWN, MODELS, convert_assistant, write_assistant
from tests.runtimes.native.families.engines import hybrid_engine
from tests.runtimes.native.families.gguf_writer import plain_vocabulary, write
from tests.runtimes.native.families.oracle import COLUMNS, TOKENS
from tests.runtimes.native.families.test_gguf import converted
from tests.runtimes.native.families.tiny import VOCAB, write_family

OPTIONS = {"threads": 1, "kv_memory": 1 << 24}


def draft_logits(runtime, lengths=KNOWN):
    """Drafts for all sequences together, each after a step in which some draft tokens were rejected."""
    states = [runtime.new_state() for _ in lengths]
    for state, known in zip(states, lengths, strict=True):
        for start in range(0, known - 2, 200):
            assert runtime.reserve(state, known + DEPTH)
            runtime.step([Span(state, TOKENS[start : min(start + 200, known - 2)], 0)])
    runtime.step([Span(state, [*TOKENS[state.length :][:2], 5, 6], 4, num_draft_tokens=3) for state in states])
    for state, known in zip(states, lengths, strict=True):
        runtime.truncate(state, known)
        assert runtime.reserve(state, known + DEPTH)
        assert runtime.can_predict(state)
    rows = [runtime.predict(states, [TOKENS[n + ahead] for n in lengths], ahead).copy() for ahead in range(DEPTH)]
    return np.stack(rows, 1)[..., :COLUMNS]


def gemma_files(folder, model="gemma4", kind="F32", **changes):
    metadata, tensors = convert_assistant(model, **changes)
    head = write(folder / "mtp-gemma-F32.gguf", metadata | plain_vocabulary(VOCAB), tensors, kind)
    return write(folder / "gemma-F32.gguf", *converted(model)), head


def qwen_files(folder, family="qwen3_5"):
    """Splits a model as llama.cpp's converter does with --no-mtp and with --mtp."""
    metadata, tensors = converted(family)
    prefix, in_head = metadata["general.architecture"], {name for name in tensors if name.startswith("blk.4.")}
    head = {name: values for name, values in tensors.items() if name in in_head or not name.startswith("blk.")}
    rest = {key: value for key, value in metadata.items() if "nextn" not in key} | {f"{prefix}.block_count": 4}
    model = write(folder / "qwen-F32.gguf", rest, {name: tensors[name] for name in tensors if name not in in_head})
    return model, write(folder / "mtp-qwen-F32.gguf", metadata, head)


@pytest.mark.parametrize("model", MODELS)
def test_gemmas_assistant_against_transformers(tmp_path, model):
    folder = write_family(model, tmp_path / "gemma")
    write_assistant(model, tmp_path / "gemma-assistant", centroids=model == "gemma4")
    expected = np.load(EXPECTED)[model]
    for path, weights in [(folder, "bf16"), (gemma_files(tmp_path, model)[0], None)]:
        found = draft_logits(load(path, speculate="mtp", weights=weights, **OPTIONS))
        assert np.abs(found - expected).mean(-1).max() < 0.005


def test_the_assistant_reads_a_cache_that_has_no_window(tmp_path):
    runtime = load(gemma_files(tmp_path)[0], context=32, **OPTIONS)
    assert runtime.capabilities.can_truncate
    assert np.abs(draft_logits(runtime, KNOWN[:1]) - np.load(EXPECTED)["gemma4"][:1]).mean() < 0.005


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_split_gguf_file_gives_the_bits_and_the_estimate_of_a_whole_one(tmp_path, family):
    (tmp_path / "whole").mkdir()
    paths = qwen_files(tmp_path, family)[0], write(tmp_path / "whole" / "qwen.gguf", *converted(family))
    split, whole = (draft_logits(load(path, **OPTIONS), [7]) for path in paths)
    np.testing.assert_array_equal(split, whole)
    split, whole = (estimate(open_checkpoint(path), EngineOptions()) for path in paths)
    assert split[1:] == whole[1:]
    assert split.weights == pytest.approx(whole.weights, rel=0.005)


@pytest.mark.parametrize("files", [gemma_files, qwen_files])
def test_a_head_is_found_or_named_and_changes_no_bit(tmp_path, files):
    model, head = files(tmp_path)
    one = request("a", TOKENS[:20], 60, ignore_eos=True, temperature=3, seed=1)
    plain = run_one(hybrid_engine(model), one)
    found = run_one(hybrid_engine(model, speculate="mtp"), one)
    head = head.rename(tmp_path / "head.bin")
    named = run_one(hybrid_engine(model, speculate=f"draft:{head}"), one)
    assert plain == found == named
    for counts in (found.speculation, named.speculation):
        assert 0 < counts["accepted"] < counts["drafted"]
    assert total_kv_memory(100, EngineOptions(speculate=f"draft:{head}")) == 100
    with pytest.raises(ModelError, match=r"no multi-token prediction .* draft:HEAD"):
        load_with_speculator(open_checkpoint(model), EngineOptions(speculate="mtp", **OPTIONS))


def test_a_named_head_replaces_the_models_own(tmp_path):
    model, head = write(tmp_path / "whole.gguf", *converted("qwen3_5")), qwen_files(tmp_path)[1]
    runtime, _ = load_with_speculator(open_checkpoint(model), EngineOptions(speculate=f"draft:{head}", **OPTIONS))
    own = load(model, **OPTIONS)
    assert runtime.capabilities.fingerprint != own.capabilities.fingerprint
    np.testing.assert_array_equal(draft_logits(runtime, [7]), draft_logits(own, [7]))


def test_a_quantized_assistant_changes_neither_the_kv_format_nor_the_fingerprint(tmp_path):
    model, _ = gemma_files(tmp_path, kind="Q8_0")
    with_head, without = (load(model, speculate=mode, **OPTIONS).capabilities for mode in ("auto", "lookup"))
    assert (with_head.has_mtp, without.has_mtp) == (True, False)
    assert with_head.fingerprint == without.fingerprint


def test_the_assistant_waits_for_a_step_after_a_cache_hit(tmp_path):
    model, _ = gemma_files(tmp_path)
    engine, plain = hybrid_engine(model, speculate="mtp"), hybrid_engine(model)
    for length in (1, 33, 33):  # The last prompt is cached up to its last token.
        one = request("a", TOKENS[:length], 8, ignore_eos=True, temperature=1, seed=1)
        drafted = run_one(engine, one)
        assert drafted == run_one(plain, one)
        assert drafted.speculation["drafted"]


def test_the_assistant_is_found_in_the_hugging_face_cache(tmp_path):
    folders = []
    for name, make in [("gemma-it", write_family), ("gemma-it-assistant", write_assistant)]:
        root = tmp_path / f"models--google--{name}"
        folders.append(make("gemma4", root / "snapshots" / "abc"))
        (root / "refs").mkdir()
        (root / "refs" / "main").write_text("abc")
    assert load(folders[0], **OPTIONS).capabilities.has_mtp


def test_a_head_is_not_taken_for_a_model(tmp_path):
    model, head = qwen_files(tmp_path)
    assert find_draft_model(model, 1 << 30).path == model
    for path in (head.rename(tmp_path / "a.gguf"), write_assistant("gemma4", tmp_path / "assistant")):
        with pytest.raises(ModelError, match="is a draft head"):
            check_runnable(open_checkpoint(path), EngineOptions())
        with pytest.raises(ModelError, match="is a draft head"):
            load(path)


def _cut(model, head):
    head.write_bytes(head.read_bytes()[:-100])


def _of_qwen(model, head):
    for file in qwen_files(model.parent):
        file.rename(head)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (_cut, "truncated"),
        (_of_qwen, "its model_type is qwen3_5_text"),
        (lambda model, head: head.write_bytes(model.read_bytes()), "not an MTP head"),
        (lambda model, head: gemma_files(model.parent, head_dim=16), "same head size"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_if_asked_for_and_else_left_out(tmp_path, caplog, spoil, cause):
    model, head = gemma_files(tmp_path)
    spoil(model, head)
    with pytest.raises(ModelError, match=f"{head.name} cannot be the MTP head .*{cause}"):
        load(model, speculate="mtp", **OPTIONS)
    assert not load(model, **OPTIONS).capabilities.has_mtp
    assert cause in caplog.text


def test_a_named_head_must_fit_the_models_format_and_family(tmp_path):
    head = write_assistant("gemma4", tmp_path / "assistant")
    for model, cause in [(gemma_files(tmp_path)[0], "GGUF files"), (write_family("qwen3", tmp_path), "Gemma 4 model")]:
        with pytest.raises(ModelError, match=cause):
            load_with_speculator(open_checkpoint(model), EngineOptions(speculate=f"draft:{head}", **OPTIONS))
