"""The main fields of each request, for the document. The dialects do the checking, and take more aliases."""

from typing import Any, Literal, Required, TypedDict

from stoker.generation.request.chat import ChatOptions
from stoker.generation.request.constraints import Constraints
from stoker.generation.request.types import Count, Effort, ExtraOutputs, Sampling
from stoker.tasks.pooling import Dimensions
from stoker.tasks.turns.new_turn import SessionRef
from stoker.text.fim import Chunk, Mode


class Named(TypedDict, total=False):
    model: str


class Kept(Named, total=False):
    keep_alive: str | float


class Streamed(Named, total=False):
    stream: bool
    cache_salt: str


class Part(TypedDict, total=False):
    type: Required[str]
    text: str
    image_url: str | dict[str, str]


class Message(TypedDict, total=False):
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: str | list[Part] | None
    reasoning_content: str
    tool_calls: list[dict[str, Any]]
    tool_call_id: str


class _OpenAI(Streamed, Sampling, Constraints, ExtraOutputs, total=False):
    stream_options: dict[Literal["include_usage", "continuous_usage_stats"], bool]
    session: SessionRef


class ChatRequest(_OpenAI, ChatOptions):
    messages: list[Message]


class CompletionRequest(_OpenAI, total=False):
    prompt: str | list[int | str | list[int]]
    input_embeds: list[list[float]]
    echo: bool
    suffix: str
    fim_mode: Mode


class EmbeddingsRequest(Named, total=False):
    input: Required[str | list[str]]
    encoding_format: Literal["float", "base64"]
    dimensions: Dimensions
    truncate: bool


class RerankRequest(Named, total=False):
    query: Required[str]
    documents: Required[list[str | dict[Literal["text"], str]]]
    top_n: Dimensions
    return_documents: bool
    truncate: bool


class _Tooled(Streamed, total=False):
    tools: list[dict[str, Any]]
    temperature: float
    top_p: float


class ResponsesRequest(_Tooled, total=False):
    input: Required[str | list[dict[str, Any]]]
    instructions: str
    previous_response_id: str
    store: bool
    max_output_tokens: Count
    tool_choice: str | dict[str, Any]
    reasoning: dict[Literal["effort"], Effort]
    text: dict[Literal["format"], dict[str, Any]]
    include: list[str]


class AnthropicRequest(_Tooled, total=False):
    messages: Required[list[Message]]
    system: str | list[Part]
    max_tokens: Count
    stop_sequences: list[str]
    top_k: Count
    tool_choice: dict[str, Any]
    thinking: dict[str, Any]


class _Ollama(Streamed, Kept, total=False):
    options: dict[str, Any]
    format: Literal["json"] | dict[str, Any]
    think: bool | Effort
    logprobs: bool
    top_logprobs: Count


class OllamaChatRequest(_Ollama, total=False):
    messages: list[Message]
    tools: list[dict[str, Any]]


class OllamaGenerateRequest(_Ollama, total=False):
    prompt: str
    suffix: str
    system: str
    raw: bool
    images: list[str]


class OllamaEmbedRequest(Kept, total=False):
    input: str | list[str]
    dimensions: Dimensions
    truncate: bool


class OllamaEmbeddingsRequest(Kept, total=False):
    prompt: str


class _LlamaCpp(Streamed, Sampling, total=False):
    n_predict: int
    n_indent: Count
    t_max_predict_ms: float
    return_tokens: bool


class LlamaCppRequest(_LlamaCpp):
    prompt: str | list[int]


class InfillRequest(_LlamaCpp, total=False):
    input_prefix: Required[str]
    input_suffix: Required[str]
    input_extra: list[Chunk]
    prompt: str


class TokenizeRequest(Named, total=False):
    content: Required[str]
    add_special: bool
    parse_special: bool
    with_pieces: bool


class DetokenizeRequest(Named):
    tokens: list[int]


class TemplateRequest(Named, ChatOptions):
    messages: list[Message]
