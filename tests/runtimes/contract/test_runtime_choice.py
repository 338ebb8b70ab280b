import json
import logging
import re
import subprocess
import sys
from types import SimpleNamespace
from typing import get_args

import pytest

from stoker.cli.commands import doctor
from stoker.errors import ModelError
from stoker.models import footprint, runtime_choice
from stoker.models.reader import open_checkpoint
from stoker.models.runtime_choice import RUNTIMES, candidate_runtimes, options_for_format
from stoker.options import EngineOptions
from stoker.runtimes import installed, loading
from stoker.runtimes.llamacpp.sizing import ByteCosts, shrink_pool, size_pool
from tests.checkpoints import write_gguf, write_tiny
from tests.runtimes.forward import load
from tests.runtimes.native.families.vision import write_gemma3

CPU, CUDA, MAC = {}, {"llamacpp": "CUDA0"}, {"llamacpp": "MTL0", "mlx": "Apple silicon"}
GIB = 1 << 30


def ranked(format, hardware, **options):
    checkpoint = SimpleNamespace(format=format, config={}, model_type="llama", projector=None)
    return candidate_runtimes(checkpoint, EngineOptions(**options), lambda runtime: hardware.get(runtime, ""))


@pytest.mark.parametrize(
    ("format", "hardware", "options", "order", "reason"),
    [
        ("gguf", CPU, {}, "native llamacpp", "no accelerator"),
        ("gguf", CUDA, {}, "llamacpp native", "CUDA0"),
        ("gguf", CUDA | {"native": "H100"}, {}, "native llamacpp", "H100"),
        ("gguf", CUDA, {"device": "cpu"}, "native", "set to cpu"),
        ("gguf", CUDA, {"device": "cuda"}, "native", "device option"),
        ("gguf", MAC, {"kv_bits": 8}, "llamacpp native", "MTL0"),
        ("gguf", CUDA, {"gpu_layers": 0}, "native llamacpp", "no accelerator"),
        ("gguf", CUDA, {"speculate": "mtp"}, "native", "speculate=mtp"),
        ("gguf", CUDA, {"runtime": "native"}, "native", "asked for"),
        ("gguf", CPU, {"gpu_layers": 9}, "llamacpp", "gpu_layers"),
        ("safetensors", CUDA, {}, "native mlx", "no accelerator"),
        ("safetensors", MAC, {}, "mlx native", "Apple silicon"),
        ("safetensors", MAC, {"weights": "q4"}, "native", "weights"),
        ("mlx", CPU, {}, "native mlx", "no accelerator"),
        ("onnx", MAC, {"providers": ("cpu",)}, "onnx", "format"),
    ],
)
def test_the_choice_follows_format_options_and_hardware(format, hardware, options, order, reason):
    found = ranked(format, hardware, **options)
    assert list(found) == order.split()
    assert reason in found[order.split()[0]]


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("safetensors", {"runtime": "llamacpp"}, "llamacpp cannot run a model in safetensors format"),
        ("gguf", {"runtime": "llamacpp", "weights": "q4"}, "weights option"),
        ("gguf", {"runtime": "native", "gpu_layers": 1}, "gpu_layers option"),
        ("gguf", {"gpu_layers": 1, "speculate": "mtp"}, "speculate=mtp option.*gpu_layers option needs it"),
        ("gguf", {"providers": ("cuda",)}, "providers option"),
        ("onnx", {"kv_bits": 8}, "kv_bits option"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(format, options, message):
    with pytest.raises(ModelError, match=message):
        ranked(format, CUDA, **options)


def test_the_runtime_option_accepts_every_runtime():
    assert get_args(EngineOptions.__annotations__["runtime"]) == ("auto", *RUNTIMES)


@pytest.mark.parametrize(
    ("format", "kept"),
    [
        ("safetensors", "weights kv_bits gpu_layers"),
        ("gguf", "kv_bits gpu_layers"),
        ("onnx", "providers"),
        ("mlx", "weights kv_bits gpu_layers"),
    ],
)
def test_a_format_keeps_the_options_that_the_loader_accepts_for_it(format, kept):
    given = {"weights": "q4", "kv_bits": 8, "gpu_layers": 0, "providers": ("cpu",)}
    kept = {name: given[name] for name in kept.split()}
    assert options_for_format(EngineOptions(**given), format) == EngineOptions(**kept)
    assert ranked(format, CPU, **kept)


WRITERS = {
    "safetensors": write_tiny,
    "vision": write_gemma3,
    "unknown architecture": lambda folder: write_tiny(folder, model_type="gpt2"),
    "gguf": lambda folder: write_gguf(write_tiny(folder), folder / "a.gguf"),
    "odd gguf": lambda folder: write_gguf(
        write_tiny(folder), folder / "a.gguf", edit=lambda writer: writer.add_logit_scale(0.5)
    ),
}


@pytest.mark.parametrize(
    ("model", "hardware", "options", "expected"),
    [
        ("safetensors", {"mlx": "CUDA"}, {}, "mlx"),
        ("safetensors", MAC, {"gpu_layers": 0}, "native"),
        ("safetensors", MAC, {}, "mlx"),
        ("safetensors", CPU, {}, "native"),
        ("unknown architecture", CPU, {}, "mlx"),
        ("vision", MAC, {}, "native"),
        ("gguf", CUDA, {}, "llamacpp"),
        ("gguf", CUDA, {"gpu_layers": 0}, "native"),
        ("odd gguf", CPU, {}, "llamacpp"),
    ],
)
@pytest.mark.usefixtures("dry_run_here")
def test_the_loader_the_estimate_and_doctor_agree(tmp_path, monkeypatch, model, hardware, options, expected):
    path = WRITERS[model](tmp_path)
    checkpoint, options = open_checkpoint(path), EngineOptions(**options)
    load_real = loading._load

    def load_native_only(name, *arguments):
        if name == "native":
            return load_real(name, *arguments)
        return SimpleNamespace(capabilities=SimpleNamespace(runtime=name, device=""))

    monkeypatch.setattr(loading, "_load", load_native_only)
    monkeypatch.setattr(loading, "accelerator", lambda runtime: hardware.get(runtime, ""))
    assert loading.load_runtime(checkpoint, options).capabilities.runtime == expected

    monkeypatch.setattr(runtime_choice, "built_for_accelerator", loading.accelerator)
    assert runtime_choice.runtime_for_estimate(checkpoint, options) == expected
    assert footprint.estimate(checkpoint, options) == footprint.estimate(checkpoint, EngineOptions(runtime=expected))

    monkeypatch.setattr(installed, "accelerator", loading.accelerator)
    monkeypatch.setattr(installed, "is_installed", lambda runtime: True)
    report = dict(doctor.describe_model(str(path), options, installed.survey()))
    assert report["Runs on"].split(",")[0] == expected


def test_doctor_refuses_the_options_that_the_loader_refuses(tmp_path):
    with pytest.raises(ModelError, match="providers option"):
        list(doctor.describe_model(str(write_tiny(tmp_path)), EngineOptions(providers=("cpu",)), installed.survey()))


def test_a_cuda_build_of_mlx_is_recognized_from_its_package(tmp_path, monkeypatch):
    monkeypatch.setitem(RUNTIMES, "mlx", RUNTIMES["mlx"]._replace(module="json"))
    monkeypatch.setattr(runtime_choice.platform, "machine", lambda: "x86_64")
    (tmp_path / "mlx_cuda_12-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert runtime_choice.built_for_accelerator("mlx") == "CUDA"


def test_a_model_with_a_vision_encoder_runs_natively_despite_an_accelerator(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loading, "accelerator", lambda runtime: MAC.get(runtime, ""))
    caplog.set_level(logging.INFO, "stoker")
    assert load(write_gemma3(tmp_path), runtime="auto").capabilities.vision
    assert "runtime mlx would use Apple silicon" in caplog.text


def test_a_missing_extra_gets_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(RUNTIMES, "llamacpp", RUNTIMES["llamacpp"]._replace(module="not_installed"))
    file = write_gguf(write_tiny(tmp_path), tmp_path / "a.gguf", edit=lambda writer: writer.add_logit_scale(0.5))
    with pytest.raises(ModelError, match=r"logit_scale is not supported; .*pip install .*\[llamacpp\]"):
        load(file, runtime="auto")
    assert "[llamacpp]" in installed.survey()["llamacpp"]["install"]


def test_the_cpu_serves_a_model_that_the_accelerated_runtime_refuses(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(loading, "accelerator", lambda runtime: CUDA.get(runtime, ""))
    caplog.set_level(logging.INFO, "stoker")
    file = write_gguf(write_tiny(tmp_path), tmp_path / "a.gguf")  # llama.cpp needs merges, which it lacks
    assert load(file, runtime="auto").capabilities.runtime == "native"
    assert re.search("WARNING .*Chose the native runtime on cpu, because the first choice refused", caplog.text)


def test_the_survey_imports_no_cpu_build_of_llama_cpp_or_mlx():
    command = [sys.executable, "-X", "importtime", "-m", installed.__name__]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    native = json.loads(done.stdout)["native"]
    assert (native["installed"], native["accelerator"], native.get("problem")) == (True, "", None)
    assert ("llama_cpp" in done.stderr) == bool(runtime_choice.built_for_accelerator("llamacpp"))
    assert "mlx_lm" not in done.stderr


@pytest.mark.parametrize("costs", [ByteCosts(4 << 20, 0, 0), ByteCosts(1 << 20, 50 << 20, 200 << 20)])
def test_llama_cpps_pool_shrinks_to_the_gpu_but_keeps_the_least_context(costs):
    def size(pool):
        return pool.blocks * costs.block + pool.seqs * costs.seq

    whole = size_pool(costs, EngineOptions(), 1 << 18, weight_bytes=16 * GIB, free=64 * GIB)
    ample, tight, none = (
        shrink_pool(whole, costs, EngineOptions(), 4096, lambda pool, room=room: size(pool) <= room)
        for room in (64 * GIB, 2 * GIB, 0)
    )
    assert ample == whole
    assert 1.9 * GIB < size(tight) <= 2 * GIB
    assert 4096 <= none.context < 6500
    assert size_pool(costs, EngineOptions(kv_memory=tight.memory), 1 << 18, 16 * GIB, 64 * GIB) == tight


@pytest.mark.parametrize("costs", [ByteCosts(4 << 20, 0, 0), ByteCosts(1 << 20, 50 << 20, 200 << 20)])
def test_llama_cpp_gets_limited_memory_by_default(costs):
    def pool_size(**options):
        return size_pool(costs, EngineOptions(**options), 1 << 18, weight_bytes=5 * GIB, free=64 * GIB)

    for options, most in [({}, 2.5 * GIB), ({"kv_memory": GIB}, GIB)]:
        blocks, seqs, context, memory = pool_size(**options)
        assert most / 2 < blocks * costs.block + seqs * costs.seq <= most
        assert context == 32 * blocks
        assert pool_size(kv_memory=memory).context == context  # as after an engine restart
    assert pool_size(context=200_000).context == 200_000
    with pytest.raises(ModelError, match="raise kv_memory or lower context"):
        pool_size(context=200_000, kv_memory=GIB)
