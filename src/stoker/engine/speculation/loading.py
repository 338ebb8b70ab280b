"""Loads a runtime together with the speculator that the `speculate` option asks for."""

from pathlib import Path

from msgspec import structs

from stoker.engine.speculation.draft_model import ModelDrafter
from stoker.engine.speculation.lookup import LookupDrafter
from stoker.engine.speculation.mtp import MTPDrafter
from stoker.engine.speculation.speculator import Speculator
from stoker.errors import ModelError
from stoker.models.checkpoint import Checkpoint
from stoker.models.mtp_head import is_mtp_head, naming_mtp_head
from stoker.models.reader import open_checkpoint
from stoker.models.speech import transcribes
from stoker.models.tokenizers.loading import check_same_vocabulary
from stoker.options import EngineOptions
from stoker.runtimes.base import Runtime
from stoker.runtimes.loading import load_runtime

_DRAFT_MODEL_SHARE = 5  # The draft model gets a fifth of the KV memory.


def load_with_speculator(checkpoint: Checkpoint, options: EngineOptions) -> tuple[Runtime, Speculator | None]:
    if transcribes(checkpoint):  # The runtime warns that it does not use the option.
        return load_runtime(checkpoint, options), None
    if options.draft_model is None:
        runtime = load_runtime(checkpoint, options)
        if options.speculate == "mtp" and not runtime.capabilities.has_mtp:
            problem = f"{checkpoint.path} has no multi-token prediction (MTP) head to speculate with"
            raise ModelError(f"{problem}; if its head is stored elsewhere, set speculate to draft:HEAD")
        return runtime, _without_draft_model(runtime, options.speculate)

    draft_checkpoint = open_checkpoint(Path(options.draft_model))
    check_same_vocabulary(checkpoint, draft_checkpoint)
    if is_mtp_head(draft_checkpoint):
        with_head = naming_mtp_head(checkpoint, draft_checkpoint.path)
        runtime = load_runtime(with_head, structs.replace(options, speculate="mtp"))
        return runtime, Speculator(LookupDrafter(), MTPDrafter(runtime), always_draft="alone")
    if total := options.kv_memory:
        options = structs.replace(options, kv_memory=total - total // _DRAFT_MODEL_SHARE)
    runtime = load_runtime(checkpoint, options)
    memory = runtime.capabilities.memory // (_DRAFT_MODEL_SHARE - 1)
    names = "threads", "kv_bits", "runtime", "device", "gpu_layers", "providers"
    shared = {name: getattr(options, name) for name in names}
    if options.device == "cpu" and draft_checkpoint.format == "gguf":
        shared |= {"device": "auto", "gpu_layers": 0}  # This also means the CPU, but llama.cpp accepts it too.
    try:
        draft_runtime = load_runtime(draft_checkpoint, EngineOptions(**shared, kv_memory=memory, speculate="off"))
    except ModelError as error:
        raise ModelError(f"the draft model, with its fifth of kv_memory, cannot be loaded: {error}") from None
    for model, capabilities in ((checkpoint, runtime.capabilities), (draft_checkpoint, draft_runtime.capabilities)):
        if not capabilities.max_draft_tokens:
            raise ModelError(f"{model.path} cannot discard rejected draft tokens on the {capabilities.runtime} runtime")
    drafter = ModelDrafter(draft_runtime, runtime.capabilities.vocab_size)
    return runtime, Speculator(LookupDrafter(), drafter, always_draft="alone")


def total_kv_memory(main_memory: int, options: EngineOptions) -> int:
    """Returns the value of `kv_memory` that leaves `main_memory` to the main model."""
    if not options.draft_model or is_mtp_head(open_checkpoint(Path(options.draft_model))):
        return main_memory
    return main_memory + main_memory // (_DRAFT_MODEL_SHARE - 1)


def _without_draft_model(runtime: Runtime, mode: str) -> Speculator | None:
    if mode == "off":
        return None
    if mode == "mtp":
        return Speculator(MTPDrafter(runtime), always_draft=True)
    if mode == "auto" and runtime.capabilities.has_mtp:
        return Speculator(LookupDrafter(), MTPDrafter(runtime), always_draft=False)
    return Speculator(LookupDrafter(), always_draft=mode == "lookup")
