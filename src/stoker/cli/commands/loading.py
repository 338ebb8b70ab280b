"""Loads the model of a verb that sends its own requests."""

from typing import Any

import typer

from stoker.errors import ModelError
from stoker.library import model as library
from stoker.models.hub.suggestions import SPEECH_MODEL, use_transcribe


def load(model: str, *, for_speech: bool = False, **keywords: Any) -> library.Model:
    """Such a verb cannot choose among adapters, so it takes one `--lora`, and applies it to every request."""
    if len(lora := keywords["lora"]) > 1:
        raise typer.BadParameter("this command applies only one adapter", param_hint="--lora")
    loaded = library.load(model, **keywords)
    if bool(loaded._pipeline.speech) != for_speech:
        loaded.close()
        raise ModelError(f"{model} is not a speech model; try {SPEECH_MODEL}" if for_speech else use_transcribe(model))
    return library.Model(loaded._pipeline.with_adapter(lora[0].partition("=")[0])) if lora else loaded
