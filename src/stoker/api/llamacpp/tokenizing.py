"""The tokenizer and template routes, for llama.cpp's clients and for lm-eval, which follows vLLM."""

from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import Any

import msgspec

from stoker.api.body import BodyDecoder, CheckedLater, ModelBody, required
from stoker.api.dialect import Call, JsonRoute
from stoker.api.openai.chat import ChatBody, ChatPromptBody, read_chat
from stoker.api.openai.handler import IGNORED
from stoker.checks import checked, countable, require_at_most, unsupported
from stoker.errors import RequestError
from stoker.generation.pipeline import Pipeline
from stoker.models.tokenizers.tokenizer import Tokenizer

# These bound the size of a response.
MAX_TOKENS = 1 << 22
MAX_PIECES = 1 << 20
MAX_TEXT_BYTES = 16 << 20


class TokenizeBody(ModelBody, total=False):
    """llama.cpp sends `content` and adds no BOS by default. vLLM sends `prompt` and adds one."""

    content: CheckedLater[str]
    add_special: CheckedLater[bool]
    prompt: CheckedLater[str]
    add_special_tokens: CheckedLater[bool]
    parse_special: bool
    with_pieces: bool


class DetokenizeBody(ModelBody):
    tokens: list[int]


def _tokenize(call: Call) -> dict[str, Any]:
    pipeline = _pipeline(call)
    tokenizer = pipeline.input_processor.tokenizer
    body: TokenizeBody = call.body
    if "content" in body and "prompt" in body:
        raise RequestError("content cannot be combined with prompt", param="content")
    if "messages" in body:
        raise unsupported("messages", "Tokenizing messages (send them to /apply-template first)")
    name = "prompt" if "prompt" in body else "content"
    bos_flag = "add_special_tokens" if name == "prompt" else "add_special"
    text = countable(checked(required(body, name), str, name), name)
    parts = tokenizer.encode_parts(text, name, marked=not body.get("parse_special", True))
    if checked(body.get(bos_flag, name == "prompt"), bool, bos_flag):
        parts = chain([tokenizer.with_bos(next(parts))], parts)
    tokens, count = _write_tokens(tokenizer, parts, name, with_pieces=body.get("with_pieces", False))
    return {"tokens": tokens, "count": count, "max_model_len": pipeline.context}


def _write_tokens(
    tokenizer: Tokenizer, parts: Iterator[list[int]], name: str, *, with_pieces: bool
) -> tuple[msgspec.Raw, int]:
    """Writes each part as JSON at once, which takes a tenth of the memory of Python's objects."""
    entry = cache(lambda token: {"id": token, "piece": _piece(tokenizer.token_bytes(token))})
    limit, unit = (MAX_PIECES, "tokens with pieces") if with_pieces else (MAX_TOKENS, "tokens")
    written, count = bytearray(b"["), 0
    for ids in filter(None, parts):
        written += b"," if count else b""
        count += len(ids)
        require_at_most(count, limit, name, unit)
        written += msgspec.json.encode([entry(token) for token in ids] if with_pieces else ids)[1:-1]
    written += b"]"
    return msgspec.Raw(written), count


def _detokenize(call: Call) -> dict[str, str]:
    processor = _pipeline(call).input_processor
    ids = call.body["tokens"]
    processor.check_ids(ids, "tokens")
    size = sum(len(processor.tokenizer.token_bytes(token)) for token in ids)
    require_at_most(size, MAX_TEXT_BYTES, "tokens", "bytes of text")
    return dict.fromkeys(("content", "prompt"), processor.tokenizer.decode(ids))


def _apply_template(call: Call) -> dict[str, str]:
    return {"prompt": _pipeline(call).input_processor.render(read_chat(call.body))}


def _props(call: Call) -> dict[str, Any]:
    pipeline = _pipeline(call)
    defaults = pipeline.input_processor.sampling_defaults
    return _tokenizer_info(call) | {
        "model_alias": pipeline.name,
        "model_path": pipeline.name,
        "default_generation_settings": {"n_ctx": pipeline.context, "params": defaults},
        "modalities": {"vision": "images" in pipeline.engine_info.features, "audio": False},
    }


def _pipeline(call: Call) -> Pipeline:
    return call.models.find(call.body.get("model") or call.query.get("model"))


def _tokenizer_info(call: Call) -> dict[str, Any]:
    processor = _pipeline(call).input_processor
    named = dict.fromkeys(("bos_token", "eos_token", "pad_token")) | processor.tokenizer.named_tokens
    return named | {"chat_template": processor.template.source if processor.template else None}


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


_TOKENIZE = BodyDecoder(TokenizeBody, {"return_token_strs": (False,)}, {"messages"})
# It accepts a whole chat completion body, and ignores the fields that do not shape the prompt.
_TEMPLATE = BodyDecoder(ChatPromptBody, {"chat_template": ()}, {*ChatBody.__annotations__, *IGNORED})
ROUTES = [
    JsonRoute("POST", "/tokenize", "Turn text into token ids", _tokenize, _TOKENIZE),
    JsonRoute("POST", "/detokenize", "Turn token ids into text", _detokenize, BodyDecoder(DetokenizeBody)),
    JsonRoute("POST", "/apply-template", "Render a chat's prompt", _apply_template, _TEMPLATE),
    JsonRoute("GET", "/tokenizer_info", "Get the special tokens", _tokenizer_info, BodyDecoder(ModelBody), ["model"]),
    JsonRoute("GET", "/props", "Get a model's settings", _props, BodyDecoder(ModelBody), ["model"]),
]
