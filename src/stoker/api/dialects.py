"""Every dialect that the server supports. If two routes match a path, the first one wins."""

from stoker.api import pooling, sessions, suggestions
from stoker.api.anthropic import messages as anthropic
from stoker.api.dialect import Dialect, JsonRoute
from stoker.api.llamacpp import completion, tokenizing
from stoker.api.ollama import downloads, generate, presets
from stoker.api.ollama import models as ollama_models
from stoker.api.openai import audio, batches, chat, completions, files, models
from stoker.api.openai.responses import handler as responses
from stoker.api.openapi import build_document
from stoker.api.replies import error_body

_OPENAPI = JsonRoute("GET", "/openapi.json", "This document", lambda _call: build_document(DIALECTS))
OPENAI = Dialect(
    [
        *models.ROUTES, suggestions.ROUTE, chat.ROUTE, completions.ROUTE, *responses.ROUTES, *pooling.ROUTES,
        *audio.ROUTES, *sessions.ROUTES, *files.ROUTES, *batches.ROUTES, _OPENAPI,
    ],
    error_body,
)  # fmt: skip
DIALECTS: list[Dialect] = [
    OPENAI,
    Dialect(anthropic.ROUTES, anthropic.error_body),
    Dialect(
        [*generate.ROUTES, *pooling.OLLAMA_ROUTES, *ollama_models.ROUTES, *downloads.ROUTES, *presets.ROUTES],
        generate.error_body,
        downloads.ABSENT,
    ),
    Dialect([*tokenizing.ROUTES, *completion.ROUTES], error_body),
]
