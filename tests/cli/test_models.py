"""pull, list, remove and doctor, on a temporary Hugging Face cache."""

import errno
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess

import pytest
from huggingface_hub import constants, file_download

from stoker.home import cache_folder
from stoker.models.hub.locate import locate
from stoker.models.hub.repository import find_cached
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from stoker.runtimes.loading import load_runtime
from tests.checkpoints import write_gguf, write_tiny
from tests.cli.commands import STOKER, error_line, listed, run_here, succeed
from tests.servers import wait_until


def test_an_interrupted_pull_resumes(hub, cache):
    hub.stall_at = chunk = constants.DOWNLOAD_CHUNK_SIZE
    hub.files["owl-Q8_0.gguf"] += bytes(chunk)
    with subprocess.Popen([*STOKER, "pull", "org/owl:Q8_0"], stderr=subprocess.PIPE) as pull:
        wait_until(lambda: [file for file in cache.rglob("*.incomplete") if file.stat().st_size == chunk])
        pull.send_signal(signal.SIGINT)
        assert (pull.stderr.read(), pull.wait(120)) == (b"", 130)
    assert listed() == []
    hub.stall_at = None
    assert "is on disk" in succeed("pull", "org/owl:Q8_0")
    assert hub.starts == [0, chunk]
    assert locate("org/owl:Q8_0").path.read_bytes() == hub.files["owl-Q8_0.gguf"]


def test_a_damaged_partial_download_is_discarded(hub, cache, gguf):
    (blobs := cache / "models--org--owl" / "blobs").mkdir(parents=True)
    (blobs / f"{hashlib.sha256(gguf).hexdigest()}.stoker.incomplete").write_bytes(b"wrong")
    assert "arrived damaged" in error_line(run_here("pull", "org/owl:Q8_0"))
    succeed("pull", "org/owl:Q8_0")
    assert hub.starts == [5, 0]


def test_a_model_stays_on_disk_when_its_repository_gets_a_new_commit(hub):
    succeed("pull", "org/owl")
    hub.commit = "b" * 40
    succeed("pull", "org/owl:Q4_0")
    hub.files = {}
    assert listed() == ["org/owl", "org/owl:Q4_0"]
    assert "is on disk" in succeed("pull", "org/owl")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_commit_during_a_download_leaves_a_whole_model(hub, name):
    hub.commits_after = {name: "b" * 40}
    succeed("pull", "org/owl")
    assert (locate("org/owl").path.name, hub.commit) == ("a" * 40, "b" * 40)
    assert hub.starts == [0]


def test_the_free_disk_must_hold_all_that_is_missing_before_any_weights_are_fetched(hub, cache, gguf, monkeypatch):
    hub.files = {"owl-Q8_0.gguf": gguf, "mmproj-F16.gguf": gguf + bytes(32)}
    usage = shutil.disk_usage(cache.parent)._replace(free=2 * len(gguf))  # Either file would fit.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert re.fullmatch(r"stoker: org/owl needs .*, but .*cache has .* free", error_line(run_here("pull", "org/owl")))
    assert (hub.starts, list(cache.glob("models--*"))) == ([], [])
    (blobs := cache / "models--org--owl" / "blobs").mkdir(parents=True)
    (blobs / f"{hashlib.sha256(gguf).hexdigest()}.stoker.incomplete").write_bytes(gguf[:32])
    succeed("pull", "org/owl")
    assert hub.starts == [0, 32]


def test_the_free_disk_must_also_hold_what_running_downloads_lack(hub, cache, gguf, monkeypatch):
    hub.files, hub.stall_at = {"owl-Q8_0.gguf": gguf, "owl-Q4_0.gguf": gguf + bytes(32)}, 0
    usage = shutil.disk_usage(cache.parent)._replace(free=2 * len(gguf))  # Either file would fit.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with subprocess.Popen([*STOKER, "pull", "org/owl:Q8_0"], stderr=subprocess.DEVNULL) as other:
        try:
            wait_until(lambda: hub.starts)
            hub.stall_at = None
            assert "free, and other downloads need" in error_line(run_here("pull", "org/owl:Q4_0"))
        finally:
            other.kill()
    succeed("pull", "org/owl:Q4_0")


def test_a_disk_that_fills_during_a_download_is_named_as_the_cause(hub, cache, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("stoker.models.hub.file_download.http_get", fail)
    assert f"{cache} became full" in error_line(run_here("pull", "org/owl:Q8_0"))


def publish(hub, commit, weights):
    """Makes a new commit on `main` and on the branch `dev`. The tag `v1` stays at the first."""
    hub.revisions.setdefault("v1", (hub.commit, hub.files))
    hub.commit, hub.files = commit, hub.files | {"owl-Q8_0.gguf": weights}
    hub.revisions["dev"] = commit, hub.files


def test_an_update_says_whether_there_was_a_newer_revision(hub, cache, owl, gguf):
    assert succeed("pull", "--update", "org/owl:Q8_0", "org/owl").count("\n") == 2
    assert "org/owl:Q8_0 is up to date, at commit aaaaaaa\n" in succeed("pull", "--update", "org/owl:Q8_0")
    publish(hub, "b" * 40, newer := gguf + bytes(64))
    succeed("pull", "org/owl:Q8_0")
    assert (old := locate("org/owl:Q8_0").path).read_bytes() == gguf

    safetensors, _, quantized, _ = succeed("pull", "--update", "org/owl", "org/owl:Q8_0").splitlines()
    assert safetensors == "org/owl was updated from commit aaaaaaa to bbbbbbb; its weights are the same"
    assert (locate("org/owl:Q8_0").path.read_bytes(), old.read_bytes(), hub.starts) == (newer, gguf, [0, 0, 0])
    earlier = quantized.rpartition(" stay until you remove ")[2]
    assert "names a commit" in succeed("pull", "--update", earlier)
    succeed("remove", earlier)
    assert (listed(), old.exists()) == (["org/owl", "org/owl:Q8_0"], False)
    assert "is a path" in error_line(run_here("pull", "--update", owl))


def test_updating_a_quantization_also_updates_the_bare_id_that_it_was_pulled_as(hub, cache, gguf):
    hub.files = {"owl-Q8_0.gguf": gguf}
    succeed("pull", "org/owl")
    publish(hub, "b" * 40, newer := gguf + bytes(64))
    succeed("pull", "--update", "org/owl:Q8_0")
    assert (listed(), locate("org/owl").path.read_bytes()) == (["org/owl:Q8_0"], newer)
    succeed("remove", "org/owl:Q8_0")
    assert not list(cache.glob("models--*"))


@pytest.mark.parametrize("name", ["org/owl:Q8_0", "org/owl@dev:Q8_0", "org/owl", "org/owl@dev"])
def test_a_failed_update_leaves_the_earlier_revision_in_use(hub, cache, gguf, name):
    hub.revisions = {"dev": (hub.commit, hub.files), "v1": (hub.commit, hub.files)}
    succeed("pull", name, "org/owl@v1:Q4_0")
    old = locate(name).path
    publish(hub, "b" * 40, gguf + bytes(64))
    hub.files["model.safetensors"] = hub.files["model.safetensors"][:-4] + bytes(4)
    digest = hashlib.sha256(hub.files["owl-Q8_0.gguf" if ":" in name else "model.safetensors"]).hexdigest()
    (cache / "models--org--owl" / "blobs" / f"{digest}.stoker.incomplete").write_bytes(b"wrong")
    assert f"{name} is on disk, but could not be updated" in error_line(run_here("pull", "--update", name))
    assert locate(name, download=False).path == old
    assert "was updated" in succeed("pull", "--update", name)
    assert "b" * 40 in locate(name, download=False).path.parts


def test_without_links_an_update_keeps_one_copy_of_each_revision(hub, cache, gguf, monkeypatch):
    monkeypatch.setitem(file_download._are_symlinks_supported_in_dir, str(cache / "models--org--owl"), False)
    succeed("pull", "org/owl:Q8_0")
    publish(hub, "b" * 40, gguf + bytes(64))
    succeed("pull", "--update", "org/owl:Q8_0")
    large = [file for file in cache.rglob("*") if file.stat().st_size >= len(gguf)]
    assert sorted(file.parent.name for file in large) == ["a" * 40, "b" * 40]
    succeed("remove", "org/owl:Q8_0")
    assert not list(cache.glob("models--*"))


def test_the_earlier_revision_of_a_branch_does_not_pass_for_main(hub, gguf):
    hub.revisions = {"dev": ("c" * 40, hub.files)}
    succeed("pull", "org/owl:Q4_0", "org/owl@dev:Q8_0")
    hub.revisions = {"dev": ("d" * 40, {"owl-Q8_0.gguf": gguf + bytes(64)})}
    succeed("pull", "--update", "org/owl@dev:Q8_0")
    assert listed() == ["org/owl:Q4_0", f"org/owl@{'c' * 40}:Q8_0", "org/owl@dev:Q8_0"]


def test_remove_also_deletes_an_earlier_revision_whose_files_had_other_names(hub, cache, gguf):
    succeed("pull", "org/owl:Q8_0", "org/owl:Q4_0")
    hub.commit, hub.files = "b" * 40, {"owl-v2-Q8_0.gguf": gguf + bytes(64)}
    succeed("pull", "--update", "org/owl:Q8_0")
    succeed("remove", "org/owl:Q8_0")
    assert (listed(), len(list(cache.glob("*/blobs/*")))) == (["org/owl:Q4_0"], 1)


def test_an_export_that_lacks_one_graph_is_not_on_disk(hub, cache, monkeypatch):
    # The check would need the extra.
    monkeypatch.setattr("stoker.models.hub.model_download.check_before_download", lambda *_: None)
    hub.files = {f"int4/{name}": name.encode() for name in ("a.onnx", "b.onnx")} | {"int4/genai_config.json": b"{}"}
    (blobs := cache / "models--org--owl" / "blobs").mkdir(parents=True)
    (blobs / f"{hashlib.sha256(b'b.onnx').hexdigest()}.stoker.incomplete").write_bytes(b"x")
    assert "arrived damaged" in error_line(run_here("pull", "org/owl"))
    assert find_cached("org/owl", "int4") is None


def test_removing_one_model_leaves_the_others_intact(hub, cache):
    succeed("pull", "org/owl", "org/owl:Q8_0", "org/owl:Q6_K", "org/owl:Q4_0")
    for name in ("org/owl:Q4_0", "org/owl:Q6_K"):
        load_runtime(open_checkpoint(locate(name).path), EngineOptions(threads=1, context=64))
    blobs = len(list(cache.glob("*/blobs/*")))

    succeed("remove", "org/owl:q4_0", "org/owl:Q8_0", "org/owl")  # Q8_0 shares its bytes with Q6_K
    assert listed() == ["org/owl:Q6_K"]
    assert len(list(cache.glob("*/blobs/*"))) == blobs - 2
    assert len(list(cache_folder("weights").glob("*.pack"))) == 1
    assert "name one of org/owl:Q6_K" in error_line(run_here("remove", "org/owl"))

    result = run_here("remove", "org/hawk", "org/owl:Q6_K")
    assert (result.returncode, "org/hawk is not in" in result.stderr) == (1, True)
    assert [*cache.glob("models--*"), *cache_folder("weights").glob("*.pack")] == []


def test_a_path_is_never_removed(cache, owl):
    assert "not in the Hugging Face cache" in error_line(run_here("remove", owl))
    assert owl.exists()


def test_a_gated_or_misspelt_model_gets_advice(hub):
    assert "accept its terms" in error_line(run_here("pull", "org/gated"))
    assert "check its spelling" in error_line(run_here("pull", "org/owk"))
    succeed("pull", "org/owl")
    assert "did you mean org/owl?" in error_line(run_here("pull", "org/owk"))
    assert "did you mean org/owl?" in error_line(run_here("generate", "Owl", "Hi", "--no-stdin"))
    succeed("pull", "org/owl:Q4_0")
    assert "did you mean org/owl:Q4_0?" in error_line(run_here("chat", "q4_0"))


def test_a_truncated_file_can_be_pulled_again(hub, gguf):
    succeed("pull", "org/owl:Q8_0")
    locate("org/owl:Q8_0").path.write_bytes(gguf[:-999])
    assert "first run: stoker remove org/owl:Q8_0" in error_line(run_here("pull", "org/owl:Q8_0"))
    succeed("remove", "org/owl:Q8_0")
    succeed("pull", "org/owl:Q8_0")


def test_doctor_describes_the_machine_and_whether_a_model_fits(cache, owl, server, runtimes):
    rows = dict(map(str.strip, line.split("  ", 1)) for line in succeed("doctor", owl).splitlines())
    assert rows.keys() >= {"Instruction set", "Threads", "Memory", "Runtime llamacpp"}
    assert (rows["Server"], rows["Runs on"], rows["Fits"]) == (f"{server.url} offers owl", "native", "yes")
    assert rows["KV cache"] == "11.2 MiB for a context of 65536 tokens"
    assert "lowered to about 5825 tokens" in succeed("doctor", owl, "--kv-memory", "1M")
    for arguments, reason in [((owl, "--kv-memory", "900T"), "is available"), (("org/owl",), "stoker pull org/owl")]:
        result = run_here("doctor", *arguments)
        assert (result.returncode, "Threads" in result.stdout, reason in result.stderr) == (1, True, True)


@pytest.fixture
def large_owl(owl, tmp_path):
    vocab_size = open_checkpoint(owl).vocab_size
    folder = write_tiny(tmp_path / "large", vocab_size=vocab_size, hidden_size=128, num_hidden_layers=16)
    shutil.copy(owl / "tokenizer.json", folder)
    return folder


def test_doctor_names_a_much_smaller_model_in_the_cache_as_a_draft_model(hub, owl, large_owl, runtimes):
    assert "Draft model" not in succeed("doctor", large_owl)
    succeed("pull", "org/owl")
    assert "add: --speculate draft:org/owl\n" in succeed("doctor", large_owl)
    assert "Draft model" not in succeed("doctor", large_owl, "--speculate", "draft:org/owl")
    assert "Draft model" not in succeed("doctor", owl)


@pytest.mark.parametrize("damage", [{"added_tokens": None}, {"added_tokens": [{}]}, {"model": None}])
def test_doctor_passes_over_a_cached_model_with_a_damaged_tokenizer(hub, cache, owl, large_owl, runtimes, damage):
    succeed("pull", "org/owl")
    (file,) = cache.rglob("tokenizer.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | damage))
    assert "Draft model" not in succeed("doctor", large_owl)


def test_doctor_names_a_draft_model_beside_a_gguf_file_only_if_the_vocabularies_agree(
    cache, owl, large_owl, runtimes, tmp_path
):
    large = write_gguf(large_owl, tmp_path / "large.gguf")
    (tmp_path / "damaged.gguf").write_bytes(b"GGUF")
    os.mkfifo(tmp_path / "pipe.gguf")
    write_gguf(write_tiny(tmp_path / "no tokenizer"), tmp_path / "no tokenizer.gguf")
    other = shutil.copytree(owl, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    write_gguf(other, tmp_path / "other.gguf")
    assert "Draft model" not in succeed("doctor", large)
    small = write_gguf(owl, tmp_path / "small owl.gguf")
    assert f"--speculate 'draft:{small}'" in succeed("doctor", large)


def test_doctor_says_what_an_unknown_architecture_needs(owl, runtimes, tmp_path):
    config = shutil.copytree(owl, tmp_path / "odd") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "gpt2"}))
    runtimes["mlx"] = {"installed": True}
    assert "'gpt2' is not supported. MLX is very slow on a CPU" in succeed("doctor", config.parent)
    runtimes["mlx"] = {"installed": False, "install": "pip install it"}
    for flags, reason in [((), "run: pip install it"), (("--runtime", "native"), "cannot run")]:
        result = run_here("doctor", config.parent, *flags)
        assert (result.returncode, "Fits" in result.stdout) == (1, False)
        assert "'gpt2' is not supported" in result.stderr
        assert reason in result.stderr
