"""Checks the models' settings at the start, so that a mistake does not wait for a model's first use to show."""

import logging
from collections.abc import Sequence

from stoker.errors import ModelError, StokerError
from stoker.hardware import available_memory
from stoker.server.models.specs import ModelSpec
from stoker.system import run_module

log = logging.getLogger(__name__)

# The imports in these functions are slow, and must not delay the start of a lone engine.


def check_settings(specs: Sequence[ModelSpec], memory: int | None) -> None:
    """Raises for a setting that suits no model. One that rules out only some models gives a warning."""
    for file in dict.fromkeys(spec.template for spec in specs if spec.template):
        from stoker.generation.input.template_check import read_checked_template

        read_checked_template(file)
    unloaded = [spec for spec in specs if not spec.at_start]  # Loading checks the others.
    if entries := dict.fromkeys(entry for spec in unloaded for entry in spec.options.logit_processors):
        _check_processors(list(entries))
    for spec in unloaded:
        for path in spec.adapter_paths:
            from stoker.models.formats.lora import read_lora

            read_lora(path)
        if reason := _incompatibility(spec, memory):
            log.warning("%s will not load: %s", spec.model.name, reason)


def _check_processors(entries: list[str]) -> None:
    """Asks a child process, because the operator's code is written to run in an engine and not in the server."""
    result = run_module("stoker.engine.check_processors", *entries)
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2]
        raise ModelError(reason or f"loading the logit processors ended with status {result.returncode}")


def _incompatibility(spec: ModelSpec, memory: int | None) -> str | None:
    """Returns why the model's headers rule out its options, if they do."""
    from stoker.block_files import BLOCK_TOKENS
    from stoker.models.footprint import estimate
    from stoker.models.offload import measure_offload
    from stoker.models.pooling import read_pooling
    from stoker.models.reader import open_checkpoint
    from stoker.models.runtime_choice import built_for_accelerator, is_installed, predict_runtime
    from stoker.server.models.memory import MemoryEstimate, choose_kv_memory

    options = spec.options
    if options.runtime != "auto" and not is_installed(options.runtime):
        raise ModelError(f"runtime {options.runtime} needs its extra; stoker doctor shows how to install it")
    checkpoint = open_checkpoint(spec.model.path)
    footprint = estimate(checkpoint, options)
    try:
        if not is_installed(runtime := predict_runtime(checkpoint, options, built_for_accelerator)):
            return f"it needs the {runtime} extra; stoker doctor shows how to install it"
        if memory or options.kv_memory:
            needs = MemoryEstimate(
                spec.model.name, footprint, options, measure_offload(spec.model.path, footprint, options)
            )
            choose_kv_memory(needs, [needs], memory or available_memory())
    except StokerError as error:
        return str(error)
    if read_pooling(checkpoint) or footprint.fixed_context:  # The option `context` does not size its memory.
        return None
    if (options.context or 0) > footprint.context:
        return f"context {options.context} is more than the model's {footprint.context} tokens"
    tokens = options.context or BLOCK_TOKENS
    if options.kv_memory and options.kv_memory < footprint.kv_bytes(tokens):
        return f"kv_memory is too small for a context of {tokens} tokens"
    return None
