"""GET /openapi.json"""

from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec

from stoker.api.openapi import bodies
from stoker.protocol.request import PRIORITIES

_JSON, _EVENTS, _LINES = "application/json", "text/event-stream", "application/x-ndjson"


class _Operation(NamedTuple):
    summary: str
    body: type | None = None
    streams: str | None = None  # the media type of a streamed answer
    query: tuple[str, ...] = ()
    answers: str = _JSON


_RERANK = _Operation("Order documents by how well they answer a query", bodies.RerankRequest)
_LLAMA_CPP = _Operation("Continue a prompt, as llama.cpp does", bodies.LlamaCppRequest, _EVENTS)
_OPERATIONS = {
    "GET /health": _Operation("200 when the server can serve, and 503 when not"),
    "GET /metrics": _Operation("Prometheus metrics", answers="text/plain"),
    "GET /openapi.json": _Operation("This document"),
    "GET /v1/models": _Operation("The models, with their status and capabilities"),
    "GET /v1/models/{name}": _Operation("One model"),
    "POST /v1/models/load": _Operation("Load a model", bodies.Kept),
    "POST /v1/models/unload": _Operation("Unload a model once its requests have ended", bodies.Named),
    "POST /v1/chat/completions": _Operation("Answer a conversation", bodies.ChatRequest, _EVENTS),
    "POST /v1/completions": _Operation("Continue a prompt, or fill in its middle", bodies.CompletionRequest, _EVENTS),
    "POST /v1/embeddings": _Operation("Turn texts into vectors", bodies.EmbeddingsRequest),
    "POST /v1/rerank": _RERANK,
    "POST /v2/rerank": _RERANK,
    "POST /v1/responses": _Operation("Create a response", bodies.ResponsesRequest, _EVENTS),
    "GET /v1/responses/{id}": _Operation("A stored response"),
    "DELETE /v1/responses/{id}": _Operation("Erase a stored response"),
    "GET /v1/responses/{id}/input_items": _Operation("A stored response's input", query=("limit", "order", "after")),
    "POST /v1/sessions": _Operation("Start a session"),
    "GET /v1/sessions": _Operation("The sessions, newest first", query=("limit", "after")),
    "GET /v1/sessions/{id}": _Operation("A session with its turns"),
    "DELETE /v1/sessions/{id}": _Operation("Erase a session"),
    "POST /v1/sessions/{id}/fork": _Operation("Fork a session"),
    "POST /v1/messages": _Operation("Answer a conversation, as Anthropic does", bodies.AnthropicRequest, _EVENTS),
    "POST /v1/messages/count_tokens": _Operation("Count a conversation's tokens", bodies.AnthropicRequest),
    "POST /api/chat": _Operation("Answer a conversation, as Ollama does", bodies.OllamaChatRequest, _LINES),
    "POST /api/generate": _Operation("Answer a prompt, as Ollama does", bodies.OllamaGenerateRequest, _LINES),
    "POST /api/embed": _Operation("Turn texts into vectors, as Ollama does", bodies.OllamaEmbedRequest),
    "POST /api/embeddings": _Operation("Turn one text into a vector", bodies.OllamaEmbeddingsRequest),
    "POST /api/show": _Operation("One model, as Ollama shows it", bodies.Named),
    "GET /api/tags": _Operation("The models, as Ollama lists them"),
    "GET /api/ps": _Operation("The loaded models"),
    "GET /api/version": _Operation("The release of Ollama whose API is followed"),
    "POST /completion": _LLAMA_CPP,
    "POST /completions": _LLAMA_CPP,
    "POST /infill": _Operation("Fill in the middle, as llama.cpp does", bodies.InfillRequest, _EVENTS),
    "POST /tokenize": _Operation("Text to token ids", bodies.TokenizeRequest),
    "POST /detokenize": _Operation("Token ids to text", bodies.DetokenizeRequest),
    "POST /apply-template": _Operation("A conversation as its prompt", bodies.TemplateRequest),
    "GET /tokenizer_info": _Operation("The tokenizer's named tokens and template", query=("model",)),
    "GET /props": _Operation("A model's settings, as llama.cpp shows them", query=("model",)),
}
_PRIORITY = {"name": "x-stoker-priority", "in": "header", "schema": {"enum": list(PRIORITIES)}}
_ERROR = {"description": "An error in the dialect's shape, which names the field at fault", "content": {_JSON: {}}}


@cache
def document() -> dict[str, Any]:
    types = list(dict.fromkeys(operation.body for operation in _OPERATIONS.values() if operation.body))
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    paths: dict[str, dict[str, Any]] = {}
    for route, operation in _OPERATIONS.items():
        method, path = route.split()
        paths.setdefault(path, {})[method.lower()] = described = _describe(path, operation)
        if operation.body:
            schema = references[types.index(operation.body)]
            described["requestBody"] = {"required": True, "content": {_JSON: {"schema": schema}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stoker", "version": version("stoker")},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _describe(path: str, operation: _Operation) -> dict[str, Any]:
    text = {"schema": {"type": "string"}}
    parts = [part.strip("{}") for part in path.split("/") if part.startswith("{")]
    parameters: list[dict[str, Any]] = [{"name": name, "in": "path", "required": True, **text} for name in parts]
    parameters += [{"name": name, "in": "query", **text} for name in operation.query]
    content: dict[str, Any] = {kind: {} for kind in (operation.answers, operation.streams) if kind}
    return {
        "summary": operation.summary,
        "parameters": parameters + [_PRIORITY] * bool(operation.streams),
        "responses": {"200": {"description": "The answer", "content": content}, "default": _ERROR},
    }
