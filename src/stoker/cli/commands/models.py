"""`stoker pull`, `list` and `remove`."""

import logging
from typing import Annotated

import typer

from stoker.cli.commands import for_each, prepare_process
from stoker.cli.ui.terminal import note, print_columns
from stoker.errors import ModelError
from stoker.options import format_size

HubIds = Annotated[
    list[str], typer.Argument(metavar="MODEL", help="A Hugging Face id: org/name, or org/name:QUANT for GGUF.")
]


def pull(models: HubIds) -> None:
    """Download models, or finish downloading them."""
    from stoker.models.hub.installed import stored_size
    from stoker.models.hub.locate import locate
    from stoker.models.hub.repository import cache_root
    from stoker.models.reader import open_checkpoint

    def pull_one(model: str) -> None:
        found = locate(model).path
        try:
            path = open_checkpoint(found).path
        except ModelError as error:
            if not found.is_relative_to(cache_root()):
                raise
            raise ModelError(f"{error}; to download it again, first run: stoker remove {model}") from None
        print(f"{model} is on disk ({format_size(stored_size(path))}): {path}", flush=True)

    prepare_process(logging.WARNING)
    for_each(models, pull_one)


def list_models() -> None:
    """List the models in the Hugging Face cache."""
    from stoker.models.hub.installed import installed_models

    if models := installed_models():
        print_columns([(model.name, model.format, format_size(model.size).rjust(10)) for model in models])
    else:
        note("there are no models on disk; to get one, try: stoker pull HuggingFaceTB/SmolLM2-360M-Instruct")


def remove(models: HubIds) -> None:
    """Delete models from the Hugging Face cache."""
    from stoker.models.hub.removal import remove_model

    for_each(models, lambda model: print(f"Removed {model} ({format_size(remove_model(model))})", flush=True))
