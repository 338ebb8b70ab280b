"""What `stoker doctor` says, as rows of a label and a text."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import psutil

from stoker._kernels import supported_isas
from stoker.client.server import Server
from stoker.errors import ModelError, StokerError
from stoker.hardware import available_memory, default_threads
from stoker.home import cache_folder, data_path
from stoker.models.hub.installed import stored_size
from stoker.models.hub.locate import Located, locate
from stoker.models.hub.repository import cache_root
from stoker.models.reader import Summary, open_checkpoint, summarize
from stoker.models.runtime_choice import predict_runtime
from stoker.options import EngineOptions, format_size
from stoker.server.models.memory import Demand, choose_kv_memory

Row = tuple[str, str]
Runtimes = dict[str, dict[str, Any]]


def survey_runtimes() -> Runtimes:
    """In a process of its own, like an engine: a GPU's driver may crash whoever asks."""
    result = subprocess.run([sys.executable, "-P", "-m", "stoker.runtimes.installed"], capture_output=True, text=True)
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
        raise StokerError(f"the runtimes cannot be examined: {reason}")
    return dict(json.loads(result.stdout.splitlines()[-1]))


def machine(options: EngineOptions, runtimes: Runtimes) -> Iterator[Row]:
    yield "Stoker", f"{version('stoker')}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    isas = supported_isas()
    if (isa := os.environ.get("STOKER_ISA", "").lower() or isas[0]) not in isas:
        raise StokerError(f"STOKER_ISA is {isa!r}, but this processor runs only {', '.join(isas)}")
    yield "Instruction set", f"{isa} (this processor runs {', '.join(isas)})"
    yield "Threads", f"{options.threads or default_threads()} (the machine has {os.cpu_count()} logical cores)"
    yield "Memory", f"{format_size(available_memory())} available of {format_size(psutil.virtual_memory().total)}"
    for name, facts in runtimes.items():
        device = f"installed, on {facts.get('accelerator') or 'the CPU'}"
        yield f"Runtime {name}", device if facts["installed"] else f"not installed; to add it, run: {facts['install']}"
    yield from {
        "Models": str(cache_root()),
        "Cache": str(cache_folder("")),
        "Sessions": str(data_path("sessions")),
    }.items()


def server(running: Server) -> Row:
    try:
        return "Server", f"{running.url} offers {', '.join(model.id for model in running.models())}"
    except StokerError as error:
        return "Server", str(error)


def model(name: str, options: EngineOptions, runtimes: Runtimes) -> Iterator[Row]:
    """By the estimate that a server makes. Raises if it cannot run, or does not fit."""
    located = locate(name, download=False)
    summary = summarize(located.path, options)
    footprint, millions = summary.footprint, round(summary.parameters / 1e6)  # an ONNX export states none
    parameters = f"{millions:,}M parameters, " if millions else ""
    yield "Model", f"{located.name}: {summary.family}, {parameters}{summary.format}"
    yield "Weights", f"{format_size(footprint.weights)} in memory, {format_size(summary.size)} on disk"
    yield "Runs on", _runtime(located, summary, options, runtimes)
    if (context := options.context or footprint.context) > footprint.context:
        yield "Context", f"{context} is more than the {footprint.context} tokens that the model states"
    if options.draft_model:
        draft = stored_size(locate(options.draft_model, download=False).path)
        footprint = footprint._replace(weights=footprint.weights + draft)
    if summary.task == "generate":
        yield "KV cache", f"{format_size(footprint.kv_bytes(context))} for a context of {context} tokens"
    demand = Demand(located.name, footprint, options)
    room = choose_kv_memory(demand, [demand], available_memory()) - footprint.sequence_bytes
    tokens = max(0, min(context, room // footprint.token_bytes if footprint.token_bytes else context))
    if tokens < (options.context or 1):
        raise ModelError(f"{located.name} does not fit: its KV memory holds {tokens} of {context} tokens")
    yield "Fits", "yes" if tokens == context else f"yes, with the context lowered to about {tokens} tokens"


def _runtime(located: Located, summary: Summary, options: EngineOptions, runtimes: Runtimes) -> str:
    if summary.task is None:
        raise ModelError(f"{located.name} is not made to generate text, to embed or to rerank")
    checkpoint = open_checkpoint(located.path)
    problem = checkpoint.unsupported
    if not problem and summary.family not in runtimes["native"]["architectures"]:
        problem = f"the architecture {summary.family!r} is not supported"
    checkpoint = replace(checkpoint, unsupported=problem)
    runtime = predict_runtime(checkpoint, options, lambda name: runtimes[name].get("accelerator", ""))
    if runtime == "native" and problem:
        raise ModelError(f"{located.name} cannot run on the native runtime: {problem}")
    if install := runtimes[runtime].get("install"):
        why = f" (on the native runtime, {problem})" if problem else ""
        raise ModelError(f"{located.name} needs the {runtime} extra{why}; to add it, run: {install}")
    return runtime if runtime == "native" else f"{runtime}, if that knows the architecture"
