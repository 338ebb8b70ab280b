"""Revisions, companion files, and the check of a model's headers before its download."""

import json
import shutil
import struct
from pathlib import Path

import gguf as gguf_package
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

from stoker.errors import ModelError
from stoker.models import footprint, runnable
from stoker.models.hub.locate import locate, with_paths_located
from stoker.models.mtp_head import mtp_head_path
from stoker.models.reader import open_checkpoint
from stoker.models.runtime_choice import RUNTIMES
from stoker.options import EngineOptions
from tests.checkpoints import write_gguf
from tests.cli.commands import error_line, listed, run_here, succeed
from tests.extras import need
from tests.runtimes.native.families.assistant import convert_assistant, write_assistant
from tests.runtimes.native.families.gguf_writer import plain_vocabulary, write
from tests.runtimes.native.families.tiny import VOCAB, write_family

IN_A_CHILD = runnable._graph_refusal


@pytest.fixture
def no_extras(monkeypatch):
    for name in ("llamacpp", "onnx", "mlx"):
        monkeypatch.setitem(RUNTIMES, name, RUNTIMES[name]._replace(module="not_installed"))


def with_type(data, tensor, type_id):
    """Changes a matrix's type in a GGUF header."""
    at = data.index(tensor.encode()) + len(tensor) + 4 + 2 * 8
    return data[:at] + struct.pack("<I", type_id) + data[at + 4 :]


def change_config(hub, **changes):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | changes).encode()


def refusal(hub, name):
    line = error_line(run_here("pull", name))
    assert (hub.starts, listed()) == ([], [])
    assert line.startswith(f"stoker: {name} was not downloaded: ")
    assert "stoker-" not in line.partition("run: ")[0]  # the temporary folder
    return line


def test_each_revision_is_a_model_of_its_own(hub, gguf):
    old, older = gguf + bytes(64), gguf + bytes(96)
    hub.revisions = {"refs/pr/1": ("b" * 40, {"owl-Q8_0.gguf": old}), "v0": ("c" * 40, {"owl-Q8_0.gguf": older})}
    pinned = f"org/owl@{'c' * 40}:Q8_0"
    succeed("pull", "org/owl:Q4_0", "https://huggingface.co/org/owl/blob/refs%2Fpr%2F1/owl-Q8_0.gguf", pinned)
    assert listed() == ["org/owl:Q4_0", pinned, "org/owl@refs/pr/1:Q8_0"]
    names = ("hf.co/org/owl:q8_0", "org/owl@refs/pr/1:Q8_0", pinned)
    assert [locate(name).path.read_bytes() for name in names] == [gguf, old, older]
    assert "has no branch, tag or commit named v9" in error_line(run_here("pull", "org/owl@v9"))
    assert "is not on disk" in error_line(run_here("remove", "org/owl@v9"))
    succeed("remove", "org/owl:Q8_0", pinned)
    assert locate("org/owl@refs/pr/1:Q8_0", download=False).path.read_bytes() == old
    assert listed() == ["org/owl:Q4_0", "org/owl@refs/pr/1:Q8_0"]


def test_remove_deletes_no_more_than_the_name_says(hub, cache, gguf):
    hub.revisions = {"v1": (hub.commit, hub.files), "v0": ("b" * 40, {"model.safetensors": b"another program's"})}
    succeed("pull", "org/owl", "org/owl@v1", "org/owl:Q8_0")
    other = Path(hf_hub_download("org/owl", "model.safetensors", revision="v0", cache_dir=cache))
    assert "is the same copy as org/owl;" in error_line(run_here("remove", "org/owl@v1"))
    assert "is one file" in error_line(run_here("remove", "hf.co/org/owl/blob/main/pytorch_model.bin"))
    (head := locate("org/owl").path / "mtp-owl.gguf").write_bytes(gguf)
    succeed("remove", "org/owl", "org/owl:mtp-owl.gguf")
    assert (listed(), other.exists(), head.exists()) == (["org/owl:Q8_0"], True, False)


def test_a_projector_comes_and_goes_with_the_models_and_a_head_comes_when_asked_for(hub, cache, gguf):
    hub.files = dict.fromkeys(("Q8_0/owl-Q8_0.gguf", "owl-Q4_0.gguf"), gguf)
    succeed("pull", "org/owl:Q4_0")
    companions = ("mmproj-F32.gguf", "mmproj-F16.gguf", "MTP/mtp-owl-Q4_0.gguf", "MTP/mtp-owl-Q8_0.gguf")
    hub.files |= {name: gguf + name.encode() for name in companions}
    succeed("pull", "org/owl:Q4_0")
    assert open_checkpoint(locate("org/owl:Q4_0").path).projector.name == "mmproj-F16.gguf"
    assert open_checkpoint(locate("org/owl").path).mtp_file is None
    checkpoint = open_checkpoint(locate("org/owl", EngineOptions(speculate="mtp")).path)
    assert (checkpoint.path.name, checkpoint.mtp_file.name) == ("owl-Q8_0.gguf", "mtp-owl-Q8_0.gguf")
    assert listed() == ["org/owl:Q4_0", "org/owl:Q8_0"]
    succeed("remove", "org/owl:Q8_0")
    assert checkpoint.projector.exists()
    succeed("remove", "org/owl:Q4_0")
    assert not list(cache.glob("models--*"))


def test_a_head_is_downloaded_as_a_draft_model_and_never_as_the_model(hub, tmp_path):
    metadata, tensors = convert_assistant("gemma4")
    hub.files["MTP/mtp-owl.gguf"] = write(
        tmp_path / "head.gguf", metadata | plain_vocabulary(VOCAB), tensors
    ).read_bytes()
    with pytest.raises(ModelError, match="is a draft head"):
        locate("org/owl:mtp-owl.gguf", EngineOptions())
    named = with_paths_located(EngineOptions(speculate="draft:org/owl:mtp-owl.gguf"))
    assert named.draft_model.endswith("MTP/mtp-owl.gguf")


def test_a_head_in_a_repository_of_its_own_comes_when_asked_for(hub, owl, tmp_path):
    def files(folder):
        return {file.name: file.read_bytes() for file in (*folder.iterdir(), owl / "tokenizer.json")}

    hub.files = files(write_family("gemma4", tmp_path / "model"))
    path = locate("org/owl").path
    assert mtp_head_path(open_checkpoint(path), "mtp") is None
    hub.files = files(write_assistant("gemma4", tmp_path / "head"))
    locate("org/owl", EngineOptions(speculate="mtp"))
    assert mtp_head_path(open_checkpoint(path), "mtp") == locate("org/owl-assistant", download=False).path


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "gpt2"}, "needs the mlx extra (on the native runtime, the architecture 'gpt2' is not"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "not made to generate text"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantiz"),
        ({"head_dim": 1024}, "head_dim is 1024"),
    ],
)
def test_a_config_that_cannot_run_stops_the_download(hub, no_extras, changes, reason):
    change_config(hub, **changes)
    assert reason in refusal(hub, "org/owl")


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_tensor_type_in_any_part_stops_the_download(hub, no_extras, owl, tmp_path, takes_ranges):
    def lengthen_header(writer):
        writer.add_description("x" * 600_000)

    write_gguf(owl, tmp_path / "owl-Q8_0.gguf", edit=lengthen_header, split_max_tensors=12)
    hub.files = {file.name: file.read_bytes() + bytes(4 << 20) for file in tmp_path.glob("*.gguf")}
    hub.takes_ranges = takes_ranges
    last = max(hub.files)
    whole, hub.files[last] = hub.files[last], with_type(hub.files[last], "blk.1.attn_v.weight", 34)
    line = refusal(hub, "org/owl")
    assert "needs the llamacpp extra (on the native runtime, its tensors of type TQ1_0 are not supported)" in line
    assert "[llamacpp]" in line
    assert hub.peeked == (1 << 20) + (256 << 10)
    hub.files[last] = whole
    succeed("pull", "org/owl")


def test_settings_that_are_stored_as_tensors_are_read_before_the_download(hub, no_extras, tmp_path, monkeypatch):
    writer = gguf_package.GGUFWriter(file := tmp_path / "a.gguf", "llama")
    writer.add_token_list(["a"])
    writer.add_tensor("token_embd.weight", np.ones((1, 100_000), np.float32))
    writer.add_tensor("rope_freqs.weight", np.float32([1, 2, 3]))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        step()
    writer.close()
    hub.files = {"a.gguf": file.read_bytes()}

    def refuse(checkpoint, options, **_):
        raise ModelError(checkpoint.tensors["rope_freqs.weight"].floats())

    monkeypatch.setattr("stoker.models.hub.preview.check_runnable", refuse)
    assert "[1. 2. 3.]" in refusal(hub, "org/owl")


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        ("org/owl:Q8_0", lambda data: data[:-99], "owl-Q8_0.gguf is truncated"),
        ("org/owl:Q8_0", lambda data: data[:999], "inside its header"),
        ("org/owl:Q8_0", lambda data: b"", "not a GGUF file"),
        ("org/owl", lambda data: b"\xff" * 8 + data[8:], "model.safetensors is truncated"),
    ],
)
def test_a_damaged_file_is_not_downloaded(hub, name, damage, reason):
    hub.files |= {file: damage(hub.files[file]) for file in ("owl-Q8_0.gguf", "model.safetensors")}
    assert reason in refusal(hub, name)


def test_the_graph_is_built_before_the_download_and_by_doctor(hub, owl, tmp_path, runtimes, no_extras, monkeypatch):
    folder = shutil.copytree(owl, tmp_path / "odd")
    tensors = load_file(owl / "model.safetensors") | {"model.extra.weight": np.ones(2, np.float32)}
    save_file(tensors, folder / "model.safetensors")
    hub.files["model.safetensors"] = (folder / "model.safetensors").read_bytes()
    reason = "on the native runtime: model.safetensors: tensor model.extra.weight is not part of a supported"
    result = run_here("doctor", folder)
    assert (result.returncode, "Fits" in result.stdout, reason in result.stderr) == (1, False, True)
    monkeypatch.setattr(runnable, "_graph_refusal", IN_A_CHILD)
    assert reason in refusal(hub, "org/owl")


def test_a_download_goes_on_if_the_headers_cannot_be_fetched(hub, gguf, caplog):
    hub.refuses_ranges = True
    assert locate("org/owl:Q8_0").path.read_bytes() == gguf
    assert "cannot be checked before its download" in caplog.text


def test_a_frontend_for_external_engines_needs_no_runtime(hub, no_extras):
    change_config(hub, model_type="odd")
    assert (locate("org/owl", EngineOptions(listen="tcp://127.0.0.1:0")).path / "model.safetensors").exists()


def test_base_weights_are_not_downloaded_without_their_adapter(hub):
    hub.files["adapter_model.safetensors"] = b"lora"
    assert "holds the adapter" in error_line(run_here("pull", "org/owl"))
    assert hub.starts == []


def test_an_export_needs_its_extra_before_the_download(hub, no_extras):
    hub.files["onnx/model_q4.onnx"] = b"graph"
    assert "needs the onnx extra" in refusal(hub, "org/owl:q4")


def test_the_installed_extras_are_asked_too(hub, gguf):
    need("llama_cpp", "llamacpp")
    need("mlx_lm", "mlx")
    hub.files["owl-Q8_0.gguf"] = gguf.replace(b"llama", b"lxxma")
    assert "nor on the llamacpp runtime: the installed version does not know" in refusal(hub, "org/owl:Q8_0")
    hub.files["owl-Q8_0.gguf"] = with_type(gguf, "blk.1.attn_v.weight", 139)
    assert "that of a fork" in refusal(hub, "org/owl:Q8_0")
    change_config(hub, head_dim=10)
    with pytest.raises(ModelError, match="--runtime mlx may run it"):
        locate("org/owl", EngineOptions())
    change_config(hub, model_type="odd")
    hub.commit = "d" * 40
    assert "mlx-lm does not know the architecture 'odd'" in refusal(hub, "org/owl")
    change_config(hub, model_type="gpt2", architectures=["GPT2ForSequenceClassification"])
    hub.commit = "c" * 40
    assert "not made to generate text" in refusal(hub, "org/owl")
    change_config(hub, architectures=["GPT2Model"])
    hub.commit = "b" * 40
    assert "MLX is very slow on a CPU" in run_here("pull", "org/owl").stderr
    assert listed() == ["org/owl"]


def test_a_file_that_falls_back_for_its_tensors_gets_the_estimate_of_llama_cpp(no_extras, cache, gguf, tmp_path):
    for data in (with_type(gguf, "blk.1.attn_v.weight", 34), gguf.replace(b"blk.1.attn_v.", b"blk.1.attn_x.")):
        (file := tmp_path / "a.gguf").write_bytes(data)
        assert footprint.estimate(open_checkpoint(file), EngineOptions()).preallocates_kv
        assert "needs the llamacpp extra" in error_line(run_here("pull", file))
