import json
import logging
import os
import platform
import signal
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec import structs

from stoker.cli.commands import prepare_process
from stoker.cli.commands.flags import DEFAULT_HOST, DEFAULT_PORT, MODEL_HELP, ApiKey, Host, Port, with_engine_flags
from stoker.cli.ui.terminal import print_columns
from stoker.errors import ModelError, StokerError
from stoker.options import EngineOptions, format_size
from stoker.system import crash_cause, run_module, shell_quote

if TYPE_CHECKING:
    from stoker.models.checkpoint import Checkpoint

Line = tuple[str, str]  # a label and its text
Runtimes = dict[str, dict[str, Any]]


@with_engine_flags
def doctor(
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    *,
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Only check that the kernels compute the expected bits.")
    ] = False,
    host: Host = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    api_key: ApiKey = None,
    options: EngineOptions,
) -> None:
    """Describe this machine, and say whether a model fits."""
    from stoker.client.server import Client
    from stoker.home import check_home

    prepare_process(logging.WARNING)
    if self_test:
        if model is not None:
            raise typer.BadParameter("the self-test takes no model", param_hint="MODEL")
        print(run_self_test(options))
        return
    check_home()
    runtimes = survey_runtimes(options.device)
    lines = list(describe_machine(options, runtimes))
    server = Client(host, port, api_key)
    try:
        lines.append(("Server", f"{server.url} offers {', '.join(served.id for served in server.models())}"))
    except StokerError as error:
        lines.append(("Server", str(error)))
    try:
        for line in describe_model(model, options, runtimes) if model is not None else ():
            lines.append(line)  # the lines before a failure are printed too
    finally:
        print_columns(lines)


def survey_runtimes(device: str = "auto") -> Runtimes:
    printed, failure = _run_module("stoker.runtimes.installed", device)
    if failure:
        raise StokerError(f"the runtimes cannot be examined: {failure}")
    return dict(json.loads(printed[-1]))


def run_self_test(options: EngineOptions) -> str:
    """Returns a sentence that says what passed, or raises."""
    from stoker._kernels import supported_isas
    from stoker.hardware import chosen_isa, default_threads

    if options.device.startswith("cuda"):
        kernels, target, advice = f"kernels on {options.device}", options.device, ""
    else:
        isa, supported = chosen_isa(), supported_isas()
        kernels, target = f"{isa} kernels", str(options.threads or default_threads())
        slower = supported[supported.index(isa) + 1 :]
        attempt = f"Try STOKER_ISA={slower[0]}, or" if slower else "Try to"
        advice = f". {attempt} install Stoker with another compiler"
    checks, failure = _run_module("stoker.runtimes.native.self_test", target)
    if not failure:
        return f"The {kernels} passed all {len(checks)} checks."
    where = f" at {checks[-1]}" if checks else ""
    raise StokerError(f"the {kernels} failed{where}: {failure}{advice}")


def _run_module(module: str, *arguments: str) -> tuple[list[str], str]:
    """Returns the lines that a child process printed, and why it failed if it did. A driver or a kernel may crash."""
    result = run_module(module, *arguments)
    failure = ""
    if cause := crash_cause(result.returncode):
        failure = f"the process crashed ({signal.strsignal(-result.returncode) if result.returncode < 0 else cause})"
    elif result.returncode:
        failure = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
    return result.stdout.splitlines(), failure


def describe_machine(options: EngineOptions, runtimes: Runtimes) -> Iterator[Line]:
    from importlib.metadata import version

    import psutil

    from stoker._kernels import supported_isas
    from stoker.cli.gpu_advice import describe_unused_gpu
    from stoker.cli.gpu_discovery import gpu_vendors
    from stoker.hardware import available_memory, chosen_isa, default_threads
    from stoker.home import cache_folder, data_path
    from stoker.models.hub.repository import cache_root

    yield "Stoker", f"{version('stoker')}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield "Instruction set", f"{chosen_isa()} (this processor runs {', '.join(supported_isas())})"
    yield "Threads", f"{options.threads or default_threads()} (the machine has {os.cpu_count()} logical cores)"
    yield "Memory", f"{format_size(available_memory())} available of {format_size(psutil.virtual_memory().total)}"
    for name, info in runtimes.items():
        device = f"installed, on {info.get('accelerator') or 'the CPU'}"
        if problem := info.get("problem"):
            device += f", because {problem}"
        yield f"Runtime {name}", device if info["installed"] else f"not installed; to add it, run: {info['install']}"
    if options.device != "cpu" and options.gpu_layers != 0:
        yield from describe_unused_gpu(gpu_vendors(), runtimes)
    yield "Models", str(cache_root())
    yield "Cache", str(cache_folder(""))
    yield "Sessions", str(data_path("sessions"))


def describe_model(name: str, options: EngineOptions, runtimes: Runtimes) -> Iterator[Line]:
    """Uses the server's memory estimate. Raises if the model cannot run or does not fit."""
    from stoker.audio.decoding import require_decoder
    from stoker.hardware import available_memory
    from stoker.models.draft_choice import find_draft_model
    from stoker.models.formats.lora import read_lora
    from stoker.models.hub.installed import stored_size
    from stoker.models.hub.locate import locate, locate_adapter
    from stoker.models.offload import measure_offload
    from stoker.models.reader import open_checkpoint, summarize
    from stoker.models.speech import speech_options
    from stoker.server.models.memory import MemoryEstimate, choose_kv_memory

    located = locate(name, download=False)
    summary = summarize(located.path, options)
    footprint = summary.footprint
    millions = round(summary.parameters / 1e6)  # 0 for an ONNX export
    parameters = f"{millions:,}M parameters, " if millions else ""
    yield "Model", f"{located.name}: {summary.family}, {parameters}{summary.format}"
    yield "Weights", f"{format_size(footprint.weights)} in memory, {format_size(summary.size)} on disk"
    if summary.task is None:
        raise ModelError(f"{located.name} is not made to generate text, to embed, to rerank or to transcribe")
    checkpoint = open_checkpoint(located.path)
    warnings: list[str] = []
    if summary.task == "transcribe":
        require_decoder()
        options, warnings = speech_options(checkpoint, options)
        if located.adapter:  # Loading refuses it, as it does `--lora`.
            options = structs.replace(options, lora=(f"={located.adapter}",))
    runtime = _runtime(checkpoint, options, runtimes)
    yield "Runs on", runtime
    yield from (("Warning", warning) for warning in (*checkpoint.warnings, *warnings))
    adapters = [locate_adapter(source, download=False) for source in options.adapters.values()]
    for path in filter(None, (located.adapter, *adapters)):
        yield "Adapter", f"{path}, for {len(read_lora(path).modules)} layers; loading checks that they fit"
    context = footprint.required_context(options) or footprint.context
    if context > footprint.context:
        yield "Context", f"{context} is more than the model's maximum of {footprint.context} tokens"
    if options.draft_model:
        draft = stored_size(locate(options.draft_model, download=False).path)
        footprint = footprint._replace(weights=footprint.weights + draft)
    if summary.task == "generate":
        yield "KV cache", f"{format_size(footprint.kv_bytes(context))} for a context of {context} tokens"
    offload = measure_offload(located.path, footprint, options)
    if offload.layers:
        yield "Offload", f"{offload.layers}, because {offload.shortage}" if offload.shortage else offload.layers
    estimate = MemoryEstimate(located.name, footprint, options, offload)
    kv_bytes = choose_kv_memory(estimate, [estimate], available_memory()) - footprint.sequence_bytes
    tokens = max(0, min(context, kv_bytes // footprint.token_bytes if footprint.token_bytes else context))
    if tokens < (footprint.required_context(options) or 1):
        raise ModelError(f"{located.name} does not fit: its KV memory holds {tokens} of {context} tokens")
    yield "Fits", "yes" if tokens == context else f"yes, with the context lowered to about {tokens} tokens"
    could_use_draft = summary.task == "generate" and runtime.startswith("native") and not options.draft_model
    if could_use_draft and (found := find_draft_model(located.path, footprint.weights)):
        flag = f"--speculate {shell_quote(f'draft:{found.name}')}"
        yield "Draft model", f"a much smaller model on disk has the same vocabulary; to draft with it, add: {flag}"


def _runtime(checkpoint: "Checkpoint", options: EngineOptions, runtimes: Runtimes) -> str:
    from stoker.models.runnable import missing_extra, verify_runtime
    from stoker.models.runtime_choice import SLOW_FALLBACK

    runtime, refusal = verify_runtime(checkpoint, options, lambda runtime: runtimes[runtime].get("accelerator", ""))
    if install := runtimes[runtime].get("install"):
        raise ModelError(missing_extra(checkpoint, runtime, install, refusal))
    if runtime != "native":
        why = f", because on the native runtime, {refusal}" if refusal else ""
        is_slow = runtime == "mlx" and not runtimes[runtime].get("accelerator")
        return f"{runtime}{why}. {SLOW_FALLBACK}" if is_slow else f"{runtime}{why}"
    if options.device.startswith("cuda") and (cause := runtimes[runtime].get("problem")):
        raise ModelError(f"device {options.device} cannot be used: {cause}")
    gpu = options.device != "cpu" and runtimes[runtime].get("accelerator")
    return f"native, on the {gpu} if it fits there; the sizes below are for main memory" if gpu else runtime
