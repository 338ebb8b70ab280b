"""Drafting with the model's own MTP head."""

import numpy as np
import pytest

from stoker.engine.speculation.loading import load_with_speculator
from stoker.errors import ModelError
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from stoker.runtimes.base import Span
from tests.engine.driving import request, run_one
from tests.runtimes.forward import load
from tests.runtimes.native.families.engines import hybrid_engine
from tests.runtimes.native.families.mtp_head import Head, write_predictable
from tests.runtimes.native.families.oracle import MTP_FAMILIES, MTP_PROMPT_LENGTH, TOKENS, recorded
from tests.runtimes.native.families.tiny import write_family


@pytest.mark.parametrize("family", MTP_FAMILIES)
@pytest.mark.parametrize("known", [1, MTP_PROMPT_LENGTH])
def test_the_head_against_numpy(tmp_path, family, known):
    """The reference starts from the hidden states of transformers."""
    tokens, states = TOKENS[: known + 8], recorded(family)["hidden"][:known]
    runtime = load(write_family(family, tmp_path), weights="bf16", speculate="mtp", kv_memory=1 << 24)
    state = runtime.new_state()
    for start in range(0, known, 25):
        assert runtime.reserve(state, known + 3)
        # Drafts and rejected tokens must not affect the state.
        runtime.predict([state], [9], 0)
        runtime.step([Span(state, [*tokens[start : min(start + 25, known)], 5, 6, 7], 0, num_draft_tokens=3)])
        runtime.truncate(state, min(start + 25, known))
    assert runtime.reserve(state, len(tokens))
    ours = [runtime.predict([state], [token], ahead)[0].copy() for ahead, token in enumerate(tokens[known:])]
    assert np.abs(ours - Head(family).draft_logits(states, tokens)).mean(axis=1).max() < 0.005
    assert np.abs(ours - Head(family).draft_logits(-states, tokens)).mean(axis=1).min() > 0.05


@pytest.mark.parametrize(
    ("mode", "sampling", "depth"),
    [
        ("mtp", {"temperature": 0, "frequency_penalty": 2}, 8),
        ("auto", {"temperature": 1.5}, 4),
    ],  # settings under which lookup finds nothing
)
def test_drafts_are_accepted_to_several_depths_or_rejected_and_change_no_bit(tmp_path, mode, sampling, depth):
    path = write_predictable(tmp_path)
    one = request("a", TOKENS[:20], 300, ignore_eos=True, **sampling)
    drafted = run_one(hybrid_engine(path, speculate=mode), one)
    assert drafted == run_one(hybrid_engine(path), one)
    counts = drafted.speculation
    assert np.count_nonzero(counts["accepted_by_depth"]) >= 4
    assert counts["rounds"] > sum(counts["accepted_by_depth"])
    assert depth <= len(counts["accepted_by_depth"]) <= 8


def test_the_head_is_loaded_only_if_speculation_uses_it(tmp_path):
    path = write_family("qwen3_5", tmp_path)
    loaded = {mode: load(path, speculate=mode).capabilities for mode in ("auto", "mtp", "lookup", "off")}
    assert [one.has_mtp for one in loaded.values()] == [True, True, False, False]
    assert loaded["auto"].fingerprint == loaded["mtp"].fingerprint != loaded["off"].fingerprint


def test_a_draft_model_runs_without_its_head(tmp_path):
    path = write_family("qwen3_5", tmp_path)
    options = EngineOptions(speculate=f"draft:{path}", kv_memory=1 << 24, threads=1)
    runtime, speculator = load_with_speculator(open_checkpoint(path), options)
    assert not runtime.capabilities.has_mtp
    assert not speculator.drafters[-1]._runtime.capabilities.has_mtp


def test_a_checkpoint_without_its_head_runs_but_refuses_mtp(tmp_path):
    def remove_head(tensors):
        for name in [name for name in tensors if name.startswith("mtp.")]:
            del tensors[name]

    path = write_family("qwen3_5", tmp_path, edit=remove_head)
    assert run_one(hybrid_engine(path, speculate="auto"), request("a", TOKENS[:9], 3, ignore_eos=True)).tokens
    with pytest.raises(ModelError, match=r"no multi-token prediction \(MTP\) head"):
        hybrid_engine(path, speculate="mtp")
