"""`stoker pull`, `list` and `remove`."""

import logging
import os
from typing import Annotated

import typer

from stoker.cli.commands import for_each, prepare_process
from stoker.cli.ui.terminal import note, print_columns
from stoker.errors import ModelError
from stoker.options import format_size

HubIds = Annotated[
    list[str], typer.Argument(metavar="MODEL", help="A Hugging Face id (org/name[@REVISION][:QUANT]) or URL.")
]


def pull(
    models: HubIds,
    update: Annotated[bool, typer.Option("--update", help="Fetch a newer revision, if there is one.")] = False,
) -> None:
    """Download models, or finish downloading them."""
    prepare_process(logging.WARNING)
    for_each(models, lambda model: _pull(model, update))


def _pull(model: str, update: bool) -> None:
    from stoker.models.hub.installed import stored_size
    from stoker.models.hub.pull import pull_model, update_model
    from stoker.models.reader import open_checkpoint

    if update and os.path.exists(os.path.expanduser(model)):  # noqa: PTH110, PTH111 (Path raises on some names)
        raise ModelError(f"{model} is a path; only a model from the Hugging Face Hub can be updated")
    if update and (outcome := update_model(model)):
        print(outcome, flush=True)
    found = pull_model(model, note).path
    print(f"{model} is on disk ({format_size(stored_size(found))}): {open_checkpoint(found).path}", flush=True)


def list_models() -> None:
    """List the models in the Hugging Face cache, and those of Ollama and LM Studio."""
    from stoker.models.hub.installed import installed_models

    if models := installed_models():
        print_columns([(one.name, one.format, f"{format_size(one.size):>10}  {one.owner}".rstrip()) for one in models])
    else:
        note("there are no models on disk; to get one, try: stoker pull HuggingFaceTB/SmolLM2-360M-Instruct")


def remove(models: HubIds) -> None:
    """Delete models from the Hugging Face cache."""
    from stoker.models.hub.removal import plan_removal

    def remove_one(model: str) -> None:
        print(f"Removed {model} ({format_size(plan_removal(model).execute())})", flush=True)

    for_each(models, remove_one)
