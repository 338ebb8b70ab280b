"""Where a model runs, and what the user is told, when the GPU is missing, unfit, full or lost."""

import gc
import inspect
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.engine.adapters import AdapterCache
from stoker.engine.speculation.loading import load_with_speculator
from stoker.errors import DeviceError, ModelError, RequestError
from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions, engine_options
from stoker.protocol.request import Adapter
from stoker.runtimes.installed import survey
from stoker.runtimes.loading import load_pooler
from stoker.runtimes.native.cuda import compiler, discovery, driver, matmuls
from stoker.runtimes.native.cuda.device import open_device
from tests.cli.commands import error_line, run_here
from tests.runtimes.forward import forward, load
from tests.runtimes.native.families import pooling, vision
from tests.runtimes.native.families.tiny import write_family
from tests.servers import serving, wait_until

MIB = 1 << 20


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture
def leave_free(emulated):
    """A function that leaves so many bytes of the emulated GPU free."""

    def leave(size):
        gc.collect()
        emulated(memory=1 << 40)
        emulated(memory=(1 << 40) - open_device(driver.find_gpu(0)).free_memory() + size)

    return leave


@pytest.mark.parametrize("device", ["gpu", "CUDA", "cuda:", "cuda:-1", "cuda:0,1", "cuda\n"])
def test_a_misspelt_device_is_refused_with_the_choices(device):
    with pytest.raises(RequestError, match="auto, cpu, cuda or cuda:N"):
        engine_options(device=device)


def test_without_a_driver_auto_is_silent_and_cuda_is_refused(tiny, monkeypatch, caplog):
    monkeypatch.setattr(driver, "DRIVER", "libabsent.so")
    monkeypatch.setattr(driver, "_function", driver._function.__wrapped__)
    assert load(tiny, device="auto").capabilities.device == "cpu"
    assert not warnings(caplog)
    with pytest.raises(ModelError, match="device cuda cannot be used: NVIDIA's driver is not installed"):
        load(tiny, device="cuda")


@pytest.mark.parametrize(
    ("options", "device"),
    [({"device": "auto"}, "cuda:0"), ({"device": "auto", "gpu_layers": 0}, "cpu"), ({"device": "cpu"}, "cpu")],
)
def test_auto_takes_the_gpu_unless_it_is_turned_off(gpu, tiny, caplog, options, device):
    assert load(tiny, context=512, **options).capabilities.device == device
    assert not warnings(caplog)


@pytest.mark.parametrize(
    "cause", ["CUDA 12.4, but CUDA 13 is needed", r"needs the cuda extra; to add it, run: .*\[cuda\]"]
)
def test_an_old_driver_or_a_missing_extra_is_named(emulated, tiny, monkeypatch, caplog, cause):
    if "extra" in cause:
        monkeypatch.setattr(discovery, "built_for_accelerator", lambda runtime: "")
    else:
        emulated(version=12040)
    with pytest.raises(ModelError, match=cause) as refusal:
        load(tiny, device="cuda")
    assert load(tiny, device="auto").capabilities.device == "cpu"
    assert warnings(caplog)[0].endswith(str(refusal.value).partition("used: ")[2])
    assert survey()["native"]["needs_cuda_extra"] == ("extra" in cause)


def test_a_gpu_that_is_too_old_is_not_told_to_get_the_extra(emulated, tiny, monkeypatch, caplog):
    monkeypatch.setattr(discovery, "built_for_accelerator", lambda runtime: "")
    emulated(capability=75)
    assert load(tiny, device="auto").capabilities.device == "cpu"
    assert warnings(caplog)[0].endswith("compute capability is 7.5, and 8.0 is needed")


def test_a_gpu_that_does_not_exist_is_refused(gpu, tiny):
    with pytest.raises(ModelError, match="there is no GPU cuda:99"):
        load(tiny, device="cuda:99")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"capability": 75}, "compute capability is 7.5, and 8.0 is needed"),
        ({"wrong_bits": 1}, "its results differ from the CPU's"),
        ({"memory": 1}, "0.0 MiB is free there, but it needs 0.1 MiB for the weights"),
    ],
)
def test_an_unfit_gpu_leaves_the_model_on_the_cpu(emulated, tiny, caplog, settings, cause):
    emulated(**settings)
    assert load(tiny, device="cuda").capabilities.device == "cpu"
    (warning,) = warnings(caplog)
    assert "runs on the CPU, and not on the Emulated GPU" in warning
    assert cause in warning


def test_an_operation_that_the_backend_lacks_leaves_the_model_on_the_cpu(gpu, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(matmuls, "_MAX_EXPERTS", 2)
    assert load(write_family("qwen3_moe", tmp_path), device="cuda").capabilities.device == "cpu"
    assert "at most 2 experts" in warnings(caplog)[0]


def test_adapters_need_the_cpu(gpu, tiny, caplog):
    assert load(tiny, device="cuda", lora=("name=path",)).capabilities.has_lora
    assert "adapters need the CPU" in warnings(caplog)[0]
    with pytest.raises(RequestError, match="on the CPU"):
        AdapterCache(load(tiny, device="cuda")).find(Adapter("path", "digest"))


def test_encoders_say_that_they_stay_on_the_cpu(gpu, tmp_path_factory, caplog):
    load(vision.write_gemma3(tmp_path_factory.mktemp("vision")))
    bert = pooling.write_pooler("bert_mean", tmp_path_factory.mktemp("bert"))
    load_pooler(open_checkpoint(bert), EngineOptions())
    assert ["encoder" in warning and "CPU" in warning for warning in warnings(caplog)] == [True, True]


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize("kv_memory", [None, 1 << 34])
def test_kv_memory_stays_within_the_gpu_and_is_given_back(leave_free, tmp_path, family, kv_memory):
    leave_free(664 * MIB)
    device = open_device(driver.find_gpu(0))
    runtime = load(write_family(family, tmp_path), kv_memory=kv_memory)
    assert 0 < runtime.capabilities.memory < 88 * MIB
    assert device.free_memory() >= 512 * MIB
    del runtime
    gc.collect()
    assert device.free_memory() == 664 * MIB


def test_a_context_that_does_not_fit_is_lowered_or_if_asked_for_runs_on_the_cpu(leave_free, tiny, caplog):
    leave_free(590 * MIB)
    assert 4096 <= load(tiny).capabilities.context < 65536
    assert "the context is lowered" in warnings(caplog)[0]
    leave_free(590 * MIB)
    assert load(tiny, device="cuda", context=65536).capabilities.device == "cpu"
    assert "MiB for KV memory, 512.0 MiB for scratch memory" in warnings(caplog)[1]


def test_a_draft_model_gets_room_too(leave_free, tiny, caplog):
    leave_free(1400 * MIB)
    options = EngineOptions(device="cuda", speculate=f"draft:{tiny}", kv_memory=1 << 34)
    runtime, _ = load_with_speculator(open_checkpoint(tiny), options)
    assert runtime.capabilities.device == "cuda:0"
    assert not warnings(caplog)


def test_running_out_of_memory_in_a_step_is_an_error(leave_free, tiny):
    runtime = load(tiny, context=4096)
    leave_free(0)
    with pytest.raises(DeviceError, match="out of memory"):
        forward(runtime, [5] * 3000)


def test_a_reply_goes_on_with_the_same_bits_when_the_gpu_is_lost(emulated, tiny, tmp_path):
    """The GPU's KV memory is larger than the host's."""
    emulated(lost_while=(lost := tmp_path / "lost"), memory=1 << 42)
    fields = {"max_tokens": 300, "seed": 1, "logprobs": 1, "extra_body": {"ignore_eos": True}}
    with serving(tmp_path, tiny, "--max-running", 100_000) as server, ThreadPoolExecutor() as pool:
        assert server.http.get("/v1/models").json()["data"][0]["device"] == "cuda:0"
        interrupted = pool.submit(server.complete, [5, 6, 7], **fields)
        wait_until(lambda: server.metric("computed_tokens_total") > 0)
        lost.touch()
        assert interrupted.result().choices == server.complete([5, 6, 7], **fields).choices
        assert "unspecified launch failure" in server.log.partition("runs on the CPU")[0]
        assert "runs on the CPU" in server.log


def test_the_doctor_names_and_tests_the_gpu(gpu, tiny):
    name = driver.find_gpu(0).name
    assert f"installed, on {name}" in run_here("doctor", "--port", "1").stdout
    assert name not in run_here("doctor", tiny, "--port", "1", "--device", "cpu").stdout
    assert "no GPU cuda:99" in run_here("doctor", tiny, "--port", "1", "--device", "cuda:99").stderr
    assert "The kernels on cuda:0 passed all" in run_here("doctor", "--self-test", "--device", "cuda:0").stdout


def test_the_doctor_reports_wrong_bits(emulated):
    emulated(wrong_bits=1)
    assert "on cuda failed at F32 weights" in error_line(run_here("doctor", "--self-test", "--device", "cuda"))


def test_machine_code_is_cached_and_damaged_code_is_compiled_again(gpu, home, monkeypatch):
    machine_code = inspect.unwrap(compiler.machine_code)  # and not the emulator's
    compiled, compile_module = [], compiler.compile_module
    monkeypatch.setattr(compiler, "compile_module", lambda *arguments: compiled.append(1) or compile_module(*arguments))
    code = machine_code(compiler.EXPERTS, 80)
    assert code.startswith(b"\x7fELF")
    assert (machine_code(compiler.EXPERTS, 80), len(compiled)) == (code, 1)
    (file,) = (home / "cache" / "cuda").iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    assert (machine_code(compiler.EXPERTS, 80), len(compiled)) == (code, 2)
    with pytest.raises(DeviceError, match=r"NVRTC cannot compile experts\.cu for sm_999"):
        machine_code(compiler.EXPERTS, 999)
