"""Every dialect that a server speaks. Where two routes match a path, the first wins."""

from stoker.api import rerank, sessions
from stoker.api.anthropic import routes as anthropic
from stoker.api.llamacpp import generating, tokenizing
from stoker.api.ollama import routes as ollama
from stoker.api.openai import routes as openai
from stoker.api.openai.responses import routes as responses

DIALECTS = [
    openai.DIALECT,
    responses.DIALECT,
    rerank.DIALECT,
    sessions.DIALECT,
    anthropic.DIALECT,
    ollama.DIALECT,
    tokenizing.DIALECT,
    generating.DIALECT,
]
