"""Rewrites regular expressions for llguidance, which reads Rust's syntax and has no lookarounds."""

import json
import re
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from stoker.protocol.compilation import on_large_stack
from stoker.protocol.lark import ANYTHING, escape

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_ESCAPE = r"\\(?:[pPxuU]\{[^}]{0,64}\}|[pP]\w|x\w{2}|u\w{4}|U\w{8}|k<\w{1,64}>|c[a-zA-Z]|.)"
_GROUP = r"\((?:\?(?:<?[=!]|P?<\w{1,64}>|[a-zA-Z-]{0,16}[:)]))?"
_OTHERS = rf"{_ESCAPE}|{_GROUP}|\{{\d{{1,20}}(?:,\d{{0,20}})?\}}|."
_ECMA_TOKEN = re.compile(rf"\[(?:\\.|[^\]\\])*+\]?|{_OTHERS}", re.DOTALL)
_RUST_TOKEN = re.compile(rf"\[\^?\]?(?:\[:\^?[a-z]{{1,6}}:\]|\\.|[^\]\\])*+\]?|{_OTHERS}", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BACKREFERENCE = re.compile(r"\\(?:[1-9]|k<\w+>)")
_ECMA_IN_RUST = {"{": r"\{", "[^]": "(?s:.)", "[]": r"[^\s\S]", r"\0": r"\x00", r"\Z": "$", r"\<": "<", r"\>": ">"}
_ECMA_IN_RUST_CLASS = {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08", r"\0": r"\x00", r"\<": "<", r"\>": ">"}
_JSON_ESCAPED = '"\\' + "".join(map(chr, range(32)))


def split_lookaheads(pattern: str) -> tuple[list[str], bool]:
    """Splits an ECMAScript pattern into Rust patterns that must all match. Also returns whether that is exact.

    The first is the pattern without its lookarounds. The others are the lookaheads directly after its initial `^`.
    If the result is not exact, it allows more than the pattern does.
    """
    kept: list[str] = []
    lookaheads = []
    exact, has_alternatives = True, False
    groups: list[int] = []  # where each open group begins in `kept`
    for token in _ECMA_TOKEN.findall(pattern):
        if _BACKREFERENCE.fullmatch(token) or token in (r"\b", r"\B"):
            token, exact = "" if token[1] in "bB" else ANYTHING, False
        elif token[0] == "(" and token[-1] != ")":
            groups.append(len(kept))
        has_alternatives |= token == "|" and not groups
        kept.append(_in_rust(token))
        if token == ")" and groups and kept[start := groups.pop()] in _LOOKAROUNDS:
            if start == 1 and kept[:2] == ["^", "(?="]:
                lookaheads.append(f"^(?:{''.join(kept[2:])}")
            else:
                exact = False
            kept[start:] = [] if start == 1 and kept[0] == "^" else ["(?:)"]  # A quantifier may follow.
    for start in groups:  # Such a pattern is invalid, and should not be taken for one that is only unsupported.
        kept[start] = "("
    if has_alternatives:
        return ["".join(kept)], exact and not lookaheads
    return ["".join(kept), *lookaheads], exact


def _in_rust(token: str) -> str:
    if token in _ECMA_IN_RUST or not token.startswith("["):
        return _ECMA_IN_RUST.get(token, token)
    return "[" + re.sub(r"\\?.", lambda part: _ECMA_IN_RUST_CLASS.get(part[0], part[0]), token[1:])


def json_escaped(pattern: str) -> str:
    """Returns a pattern for the same texts as they are written inside a JSON string. Raises ValueError."""
    parts = []
    dot_matches_newline = [False]  # for each open group
    for token in _RUST_TOKEN.findall(pattern):
        if token[0] == "(":
            flags = re.fullmatch(r"\(\?([a-zA-Z]*)-?([a-zA-Z]*)[:)]", token)
            on, off = flags.groups() if flags else ("", "")
            if "x" in on:
                raise ValueError("the regex flag x is not supported")
            before = dot_matches_newline.pop() if token[-1] == ")" else dot_matches_newline[-1]
            dot_matches_newline.append("s" in on or (before and "s" not in off))
        elif token == ")":
            dot_matches_newline[1:] = dot_matches_newline[1:-1]
        elif token == ".":
            token = _json_escaped_class(r"[\s\S]" if dot_matches_newline[-1] else r"[^\n]")
        elif token in _JSON_ESCAPED:
            token = _escapes(token)
        elif token[0] == "[" or (token[0] == "\\" and token[1:] not in "Az/.*+?|()[]{}^$-"):
            token = _json_escaped_class(token)
        parts.append(token)
    return "".join(parts)


@lru_cache(256)
def _json_escaped_class(characters: str) -> str:
    allowed = first_bytes(rf"start: /[{characters}&&[\x00-\x7f]]/")
    if not (escaped := "".join(char for char in _JSON_ESCAPED if ord(char) in allowed)):
        return characters
    return rf'(?:[{characters}&&[^"\\\x00-\x1f]]|{_escapes(escaped)})'


def _escapes(characters: str) -> str:
    if set(characters) >= set(_JSON_ESCAPED) - set("\r\n"):
        newlines = "r" * ("\r" in characters) + "n" * ("\n" in characters)
        return rf'(?-i:\\(?:["\\bft{newlines}]|u00(?:0[0-7bef]|1[0-9a-f])))'
    return f"(?-i:{'|'.join(escape(json.dumps(char)[1:-1]) for char in characters)})"


def first_bytes(grammar: str) -> set[int]:
    """Returns the bytes with which a text of this Lark grammar can begin. There are none if it does not compile."""
    from llguidance import LLMatcher

    mask = on_large_stack(lambda text: LLMatcher(_byte_tokenizer(), text, log_level=0).compute_logit_bias(), grammar)
    return {byte for byte in range(256) if mask[byte]}


@cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
