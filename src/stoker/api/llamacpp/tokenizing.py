"""The tokenizer and the template, as llama.cpp's clients and lm-eval (which follows vLLM) ask for them."""

from typing import Any

from stoker.api.dialect import Call, Dialect, Query, dismiss_rest, required, take
from stoker.api.openai.chat import take_chat
from stoker.api.openai.errors import error_body
from stoker.checks import checked, countable, unsupported
from stoker.errors import RequestError
from stoker.generation.input.processor import InputProcessor
from stoker.generation.pipeline import Pipeline


def _tokenize(call: Call) -> dict[str, Any]:
    """The two families name the text differently, and differ in whether BOS is added by default."""
    pipeline, fields = _pipeline(call), call.fields
    tokenizer = pipeline.input_processor.tokenizer
    if "content" in fields and "prompt" in fields:
        raise RequestError("content cannot be combined with prompt", param="content")
    if "messages" in fields:
        raise unsupported("messages", "Tokenizing messages (send them to /apply-template first)")
    name, flag = ("prompt", "add_special_tokens") if "prompt" in fields else ("content", "add_special")
    text = countable(checked(required(fields, name), str, name), name)
    ids = tokenizer.encode_marked(text) if take(fields, "parse_special", bool) is False else tokenizer.encode(text)
    fields.setdefault(flag, name == "prompt")
    if take(fields, flag, bool):
        ids = tokenizer.with_bos(ids)
    tokens: list[Any] = ids
    if take(fields, "with_pieces", bool):
        tokens = [{"id": token, "piece": _piece(tokenizer.token_bytes(token))} for token in ids]
    dismiss_rest(fields, {"return_token_strs": (False,)}, ())
    return {"tokens": tokens, "count": len(ids), "max_model_len": pipeline.context}


def _detokenize(call: Call) -> dict[str, str]:
    input_processor = _pipeline(call).input_processor
    ids = checked(required(call.fields, "tokens"), list[int], "tokens")
    input_processor.check_ids(ids, "tokens")
    return dict.fromkeys(("content", "prompt"), input_processor.tokenizer.decode(ids))


def _tokenizer_info(call: Call) -> dict[str, Any]:
    return _info(_pipeline(call).input_processor)


def _apply_template(call: Call) -> dict[str, str]:
    """The body is that of a chat completion; the fields that do not shape the prompt have no effect."""
    input_processor, chat = _pipeline(call).input_processor, take_chat(call.fields)
    for name, harmless in (("add_generation_prompt", True), ("chat_template", None)):
        if call.fields.get(name, harmless) != harmless:
            raise unsupported(name)
    return {"prompt": input_processor.render(chat)}


def _props(call: Call) -> dict[str, Any]:
    pipeline = _pipeline(call)
    defaults = pipeline.input_processor.sampling_defaults
    return _info(pipeline.input_processor) | {
        "model_alias": pipeline.name,
        "model_path": pipeline.name,
        "default_generation_settings": {"n_ctx": pipeline.context, "params": defaults},
        "modalities": {"vision": "images" in pipeline.engine_info.features, "audio": False},
    }


def _pipeline(call: Call) -> Pipeline:
    return call.models.find(take(call.fields, "model", str) or call.query.get("model"))


def _info(input_processor: InputProcessor) -> dict[str, Any]:
    named = dict.fromkeys(("bos_token", "eos_token", "pad_token")) | input_processor.tokenizer.named_tokens
    return named | {"chat_template": input_processor.template.source if input_processor.template else None}


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


DIALECT = Dialect(
    [
        Query("POST", "/tokenize", _tokenize),
        Query("POST", "/detokenize", _detokenize),
        Query("GET", "/tokenizer_info", _tokenizer_info),
        Query("POST", "/apply-template", _apply_template),
        Query("GET", "/props", _props),
    ],
    error_body,
)
