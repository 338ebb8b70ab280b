"""`stoker pull`, `list` and `remove`."""

import logging
from typing import Annotated

import typer

from stoker.cli.commands import for_each, prepare_process
from stoker.cli.ui.terminal import note, print_columns
from stoker.errors import ModelError
from stoker.options import format_size

HubIds = Annotated[
    list[str], typer.Argument(metavar="MODEL", help="A Hugging Face id (org/name[@REVISION][:QUANT]) or URL.")
]


def pull(models: HubIds) -> None:
    """Download models, or finish downloading them."""
    prepare_process(logging.WARNING)
    for_each(models, _pull)


def _pull(model: str) -> None:
    from stoker.models.hub.installed import stored_size
    from stoker.models.hub.locate import fetch_companion, find_on_disk, locate
    from stoker.models.hub.repository import cache_root
    from stoker.models.reader import open_checkpoint
    from stoker.models.runnable import check_runnable
    from stoker.models.runtime_choice import SLOW_FALLBACK, built_for_accelerator

    if found := find_on_disk(model):
        try:
            fetch_companion(model, found, "mmproj")
        except ModelError as error:  # The model is complete without its projector, so pulling it works offline.
            note(f"no projector was added to {model}: {error}")
    found = locate(model).path
    try:
        checkpoint = open_checkpoint(found)
    except ModelError as error:
        if not found.is_relative_to(cache_root()):
            raise
        raise ModelError(f"{error}; to download it again, first run: stoker remove {model}") from None
    runtime = check_runnable(checkpoint, None)
    if runtime == "mlx" and not built_for_accelerator(runtime):
        note(f"{model} runs only on the mlx runtime. {SLOW_FALLBACK}")
    print(f"{model} is on disk ({format_size(stored_size(found))}): {checkpoint.path}", flush=True)


def list_models() -> None:
    """List the models in the Hugging Face cache, and those of Ollama and LM Studio."""
    from stoker.models.hub.installed import installed_models

    if models := installed_models():
        print_columns([(one.name, one.format, f"{format_size(one.size):>10}  {one.owner}".rstrip()) for one in models])
    else:
        note("there are no models on disk; to get one, try: stoker pull HuggingFaceTB/SmolLM2-360M-Instruct")


def remove(models: HubIds) -> None:
    """Delete models from the Hugging Face cache."""
    from stoker.models.hub.removal import remove_model

    for_each(models, lambda model: print(f"Removed {model} ({format_size(remove_model(model))})", flush=True))
