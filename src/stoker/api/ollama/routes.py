"""The routes of Ollama's dialect."""

from stoker.api.dialect import Dialect, Generating, Query
from stoker.api.ollama.chat import ChatExchange
from stoker.api.ollama.embed import EmbedExchange, OlderEmbedExchange
from stoker.api.ollama.exchange import error_body
from stoker.api.ollama.generate import GenerateExchange
from stoker.api.ollama.models import list_models, list_running, show_model

# The release of Ollama whose API this follows. Clients refuse a server whose version is low.
_VERSION = "0.33.0"

DIALECT = Dialect(
    [
        Generating("/api/chat", ChatExchange),
        Generating("/api/generate", GenerateExchange),
        Generating("/api/embed", EmbedExchange),
        Generating("/api/embeddings", OlderEmbedExchange),
        Query("GET", "/api/tags", list_models),
        Query("GET", "/api/ps", list_running),
        Query("POST", "/api/show", show_model),
        Query("GET", "/api/version", lambda _call: {"version": _VERSION}),
    ],
    error_body,
)
