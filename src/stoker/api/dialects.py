"""Every dialect that a server speaks. Where two routes match a path, the first wins."""

from stoker.api import rerank, sessions
from stoker.api.anthropic import routes as anthropic
from stoker.api.dialect import Call, Dialect, Query
from stoker.api.llamacpp import generating, tokenizing
from stoker.api.ollama import routes as ollama
from stoker.api.openai import routes as openai
from stoker.api.openai.responses import routes as responses


def _describe(_call: Call) -> object:
    from stoker.api.openapi.document import document  # few servers are ever asked

    return document()


DIALECTS = [
    openai.DIALECT,
    responses.DIALECT,
    rerank.DIALECT,
    sessions.DIALECT,
    anthropic.DIALECT,
    ollama.DIALECT,
    tokenizing.DIALECT,
    generating.DIALECT,
    Dialect([Query("GET", "/openapi.json", _describe)], openai.DIALECT.error_body),
]
