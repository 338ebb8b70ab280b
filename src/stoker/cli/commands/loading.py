"""Loads the model of a verb that sends its own requests."""

from typing import Any

import typer

from stoker.library import model as library


def load(model: str, **keywords: Any) -> library.Model:
    """Such a verb cannot choose among adapters, so it takes one `--lora`, and applies it to every request."""
    if len(lora := keywords["lora"]) > 1:
        raise typer.BadParameter("this command applies only one adapter", param_hint="--lora")
    loaded = library.load(model, **keywords)
    return library.Model(loaded._pipeline.with_adapter(lora[0].partition("=")[0])) if lora else loaded
