"""Every instruction set, compiler and processor gives the recorded bits. `scripts/record_hashes.py` records them."""

import json

import pytest

from scripts.record_hashes import record
from stoker.models.families import DECODERS, ENCODERS
from stoker.protocol.sampling import SAMPLER_FIELDS
from stoker.runtimes.fingerprint import ARITHMETIC_VERSION
from stoker.runtimes.native.self_test import checks
from tests.devices import CHOSEN, TARGETS
from tests.golden.cases import CASES, RECORDED, SAMPLERS
from tests.runtimes.native.families import pooling, tiny
from tests.runtimes.native.families.tiny_models import MODELS

BEST = TARGETS[0]
HASHES = json.loads(RECORDED.read_text())["hashes"]
CPU_ONLY = {one for name, model in MODELS.items() if model.cpu_only for one in (name, *model.variants)} | {"whisper"}
# These models only rearrange the kernels of others, so one instruction set is enough, and they skip the CUDA emulator.
NO_NEW_KERNELS = {
    "deepseek_v2", "deepseek_v2_groups", "glm4_moe_lite", "gemma4_unified", "gemma4_unified_image", "gpt_oss_published",
    "granite", "granitemoe", "granitemoeshared", "granite4_attention", "lfm2", "mixtral", "qwen2_moe",
    "qwen2_moe_window", "qwen3_next", "qwen3_vl_moe", "nomic_bert_mean", "gemma_dense", "modernbert_rerank",
    "modernbert_dense_rerank", "qwen3_rerank", "qwen3_yes_rerank",
}  # fmt: skip
RUNS = [
    pytest.param(target, case, marks=() if target == BEST else pytest.mark.slow)
    for target in TARGETS
    for case in CASES
    if case.split()[0] not in NO_NEW_KERNELS or (target == BEST and CHOSEN != "emulator")
]


@pytest.mark.parametrize(("target", "case"), RUNS)
def test_results_have_the_recorded_bits(target, case, tmp_path, monkeypatch):
    if target != "cuda":
        monkeypatch.setenv("STOKER_ISA", target)
    elif case.split()[0] in CPU_ONLY:
        pytest.skip("the CUDA backend refuses this family")
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "home"))  # Each instruction set packs the weights itself.
    assert CASES[case](tmp_path) == HASHES[case]


def test_every_family_and_sampling_field_has_a_case():
    tested = {"llama", "whisper", *(tiny.text_config(name)["model_type"] for name in tiny.FAMILIES)}
    assert tested | {family for family, _ in pooling.VARIANTS.values()} >= DECODERS.keys() | ENCODERS.keys()
    assert {field for fields in SAMPLERS.values() for field in fields} >= SAMPLER_FIELDS.keys()


def test_no_setting_of_a_case_is_without_effect():
    hashes = [*HASHES["samplers"].values(), *(one["logits"] for one in HASHES.values() if "logits" in one)]
    assert len(set(hashes)) == len(hashes)


@pytest.mark.parametrize("file", [RECORDED, checks.RECORDED], ids=["golden", "self-test"])
def test_the_hashes_are_those_of_this_version(file):
    assert json.loads(file.read_text())["arithmetic_version"] == ARITHMETIC_VERSION


def test_a_hash_changes_only_with_the_version(tmp_path, monkeypatch):
    file = tmp_path / "hashes.json"
    record(file, {"old": "1"})
    record(file, {"old": "1", "new": "2"})
    with pytest.raises(SystemExit, match=r"raise ARITHMETIC_VERSION: old$"):
        record(file, {"old": "3", "new": "2"})
    assert json.loads(file.read_text())["hashes"] == {"old": "1", "new": "2"}

    monkeypatch.setattr("scripts.record_hashes.ARITHMETIC_VERSION", ARITHMETIC_VERSION + 1)
    record(file, {"old": "3"})
    assert json.loads(file.read_text()) == {"arithmetic_version": ARITHMETIC_VERSION + 1, "hashes": {"old": "3"}}
