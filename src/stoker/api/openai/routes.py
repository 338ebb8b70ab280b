"""The routes of OpenAI's dialect."""

from stoker.api.dialect import Dialect, Generating, Query
from stoker.api.openai.chat import ChatExchange
from stoker.api.openai.completions import CompletionExchange
from stoker.api.openai.embeddings import EmbeddingsExchange
from stoker.api.openai.errors import error_body
from stoker.api.openai.models import list_models, load_model, show_model, unload_model

DIALECT = Dialect(
    [
        Query("GET", "/v1/models", list_models),
        Query("POST", "/v1/models/load", load_model),
        Query("POST", "/v1/models/unload", unload_model),
        Query("GET", "/v1/models/{name:path}", show_model),
        Generating("/v1/chat/completions", ChatExchange),
        Generating("/v1/completions", CompletionExchange),
        Generating("/v1/embeddings", EmbeddingsExchange),
    ],
    error_body,
)
