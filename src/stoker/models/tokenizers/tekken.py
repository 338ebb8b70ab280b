"""Converts Mistral's tekken.json to a tokenizer.json. Such a repository has no chat template, so one is made here."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from stoker.models.checkpoint import read_json, validate
from stoker.models.tokenizers.byte_level import byte_level_spec, spell
from stoker.models.tokenizers.tokenizer import TOKEN_FLAGS

FILE_NAME = "tekken.json"
NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
# Older files do not list their control tokens, and have these.
_DEFAULT_CONTROLS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)

_TEMPLATE = """
{%- set users = messages | selectattr('role', 'eq', 'user') | list %}
{{- bos_token }}
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {{- '[SYSTEM_PROMPT]' + message.content + '[/SYSTEM_PROMPT]' }}
    {%- elif message.role == 'user' %}
        {%- if tools and message is sameas users[TOOLS_TURN] %}
            {{- '[AVAILABLE_TOOLS]' + tools | tojson + '[/AVAILABLE_TOOLS]' }}
        {%- endif %}
        {{- '[INST]' + message.content + '[/INST]' }}
    {%- elif message.role == 'tool' %}
        {{- '[TOOL_RESULTS]' + RESULT_TEXT + '[/TOOL_RESULTS]' }}
    {%- else %}
        {{- message.content or '' }}
        {%- for call in message.tool_calls or [] %}
            {%- set name, arguments = call.function.name, call.function.arguments %}
            {{- CALL_TEXT }}
        {%- endfor %}
        {{- eos_token }}
    {%- endif %}
{%- endfor %}"""
_RESULT_WITH_ID = "message.tool_call_id + '[TOOL_CONTENT]' + message.content"
# For each version: the user turn that follows the tools, a tool's result, and a call.
_VERSIONS = {
    "v7": (
        "-1",
        _RESULT_WITH_ID,
        "('[TOOL_CALLS][' if loop.first else ', ') + {'name': name, 'arguments': arguments, 'id': call.id} | tojson"
        " + (']' if loop.last else '')",
    ),
    "v11": ("-1", _RESULT_WITH_ID, "'[TOOL_CALLS]' + name + '[CALL_ID]' + call.id + '[ARGS]' + arguments | tojson"),
    "v13": ("0", "message.content", "'[TOOL_CALLS]' + name + '[ARGS]' + arguments | tojson"),
}


class _Config(Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: Annotated[int, Meta(ge=3, le=1 << 16)]
    version: str = ""


class _Token(Struct):
    token_bytes: bytes


class _Control(Struct):
    rank: int
    token_str: str


class _Tekken(Struct):
    config: _Config
    vocab: list[_Token]  # by rank
    special_tokens: list[_Control] | None = None


def read_tekken(file: Path) -> tuple[dict[str, Any], str | None]:
    """Returns the tokenizer.json, and the chat template if the file's version is known."""
    tekken = validate(file, read_json(file), _Tekken)
    config, first = tekken.config, tekken.config.default_num_special_tokens
    listed = {one.rank: one.token_str for one in tekken.special_tokens or ()}
    listed = listed or dict(enumerate(_DEFAULT_CONTROLS.split()))
    controls = [listed.get(token, f"<SPECIAL_{token}>") for token in range(first)]
    pieces = [spell(one.token_bytes) for one in tekken.vocab[: config.default_vocab_size - first]]
    known = set(pieces)
    # Tekken joins the neighbours that make the token of the lowest rank, which is BPE with merges in that order.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in known and piece[cut:] in known
    ]
    spec = byte_level_spec([config.pattern], merges, ignore_merges=True)
    spec["model"] |= {"type": "BPE", "vocab": {piece: token for token, piece in enumerate([*controls, *pieces])}}
    spec["added_tokens"] = [
        {"id": token, "content": text, "special": True, **TOKEN_FLAGS} for token, text in enumerate(controls)
    ]
    return {"version": "1.0", **spec}, _chat_template(config.version)


def _chat_template(version: str) -> str | None:
    if version not in _VERSIONS:
        return None
    turn, result, call = _VERSIONS[version]
    return _TEMPLATE.replace("TOOLS_TURN", turn).replace("RESULT_TEXT", result).replace("CALL_TEXT", call)
