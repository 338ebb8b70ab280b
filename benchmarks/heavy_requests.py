"""The requests that `benchmarks.budgets` sends. Each is built from one number, its size."""

import base64
import io
import json
import math
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

from PIL import ExifTags, Image

from stoker.api.llamacpp.tokenizing import MAX_PIECES, MAX_TOKENS
from stoker.checks import MAX_COUNTED_LENGTH, MAX_PROMPT_TOKENS
from stoker.generation.input.chat_format import MAX_CHAT_VALUES
from stoker.generation.request.types import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOPS
from stoker.json_limits import MAX_CONTAINERS, MAX_DIGITS, MAX_STRINGS, MAX_VALUES

CONTEXT, VOCAB, HIDDEN = 32_768, 49_152, 64  # of the text model
CHAT, COMPLETIONS, COUNT = "/v1/chat/completions", "/v1/completions", "/v1/messages/count_tokens"
_SPARE = 100  # for the rest of a body
_BODY = (32 << 20) - 1000


class Case(NamedTuple):
    path: str
    build: Callable[[int], dict | bytes]
    unit: str
    usual: int
    largest: int | None = None  # what the limits accept, if that is neither the usual size nor ten times that
    model: str = "text"
    copies: int = 1  # sent at once
    idempotent: bool = False

    @property
    def sizes(self):
        return sorted({self.usual, 10 * self.usual, self.largest or self.usual})


def user(content, **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}


def repeated(body, item, count):
    """Writes the body with an array of `count` items in place of "ITEMS", without building them."""
    return json.dumps(body).encode().replace(b'"ITEMS"', b"[%b]" % (b"%b," % item * count)[:-1])


def digits(count):
    return ("1234567890" * (count // 10 + 1))[:count]


def prose(count):
    return ("Owls hunt at night, and sleep by day. " * (count // 38 + 1))[:count]


def metadata(item):
    return lambda count: repeated(user("Hi", metadata="ITEMS"), item, count)


def tools(count):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    return user("Hi", tools=[{"name": f"tool{index}", "input_schema": schema} for index in range(count)])


def arguments(count):
    call = {"id": "a", "function": {"name": "f", "arguments": repeated({"a": "ITEMS"}, b"[]", count // 100).decode()}}
    return {"messages": [{"role": "assistant", "tool_calls": [call] * 100}], "max_tokens": 1}


def with_images(*files):
    urls = (f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in files)
    return user([{"type": "image_url", "image_url": url} for url in urls])


def blank_png(megapixels):
    """Writes a transparent square row by row, so that this process stays small."""
    side = math.isqrt(megapixels * 10**6)
    deflater = zlib.compressobj()
    pixels = b"".join(deflater.compress(bytes(1 + 4 * side)) for _ in range(side)) + deflater.flush()
    chunks = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 6, 0, 0, 0), b"IDAT" + pixels, b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def blank_pngs(megapixels):
    def build(count):
        file = blank_png(megapixels)
        return with_images(*(file + bytes(index) for index in range(count)))  # Each file is decoded, as they differ.

    return build


def photo(kind, **options):
    def build(megapixels):
        width = min(math.isqrt(megapixels * 10**6 * 4 // 3), 10_000)  # That is over the limit already.
        (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
        Image.new("RGB", (width, width * 3 // 4), "teal").save(file := io.BytesIO(), kind, exif=exif, **options)
        return with_images(file.getvalue())

    return build


def choices(count, **fields):
    return {"prompt": "Hi", "max_tokens": 2, "n": count, **fields}


def stops(count):
    return choices(count, stop=[f"{index:03}".ljust(MAX_STOP_LENGTH, "x") for index in range(MAX_STOPS)])


def enum(count):
    return choices(48, json_schema={"enum": [f"value{index}" for index in range(count)]})


def alternatives(count):
    return choices(1, grammar="root ::= " + " | ".join(f'"v{index}"' for index in range(count)))


def penalties(count):
    stop_ids = list(range(3, VOCAB - 9))
    return choices(count, frequency_penalty=1, repetition_penalty=1.1, stop_token_ids=stop_ids, min_tokens=1)


def chat_logprobs(count):
    return user("Hi", n=count, max_tokens=12, ignore_eos=True, logprobs=True, top_logprobs=20)


def texts(count):
    return {"input": [prose(count // 2048)] * 2048, "truncate": True}


CASES = {
    # Tokenizing
    "tokenize": Case("/tokenize", lambda n: {"content": digits(n)}, "digits", 4_000_000, MAX_TOKENS),
    "tokenize-pieces": Case(
        "/tokenize", lambda n: {"content": digits(n), "with_pieces": True}, "digits", 400_000, MAX_PIECES
    ),
    "tokenize-spaces": Case("/tokenize", lambda n: {"content": " " * n}, "spaces", 400_000, 1 << 20),
    "tokenize-at-once": Case("/tokenize", lambda n: {"content": digits(n)}, "digits, 16 times", 40_000, copies=16),
    "detokenize": Case(
        "/detokenize", lambda n: repeated({"tokens": "ITEMS"}, b"1000", n), "ids", 10**6, MAX_VALUES - _SPARE
    ),
    "count": Case(COUNT, lambda n: user(digits(n)), "digits", 4_000_000, MAX_COUNTED_LENGTH - _SPARE),
    "chat": Case(CHAT, lambda n: user(digits(n)), "digits", 4_000_000, 2_000_000),
    "chat-emoji": Case(CHAT, lambda n: user("🦉" + "a" * n), "characters", 3_000_000, MAX_COUNTED_LENGTH - _SPARE),
    "session": Case(CHAT, lambda n: user(digits(n), session={"id": "SESSION"}), "digits", 4_000_000, 2_000_000),
    "completion": Case(COMPLETIONS, lambda n: {"prompt": digits(n)}, "digits", 4_000_000, 2_000_000),
    "prompts": Case(
        COMPLETIONS,
        lambda n: {"prompt": [digits(n // 1024)] * 1024, "max_tokens": 1},
        "digits",
        400_000,
        MAX_PROMPT_TOKENS,
    ),
    "infill": Case(
        "/infill", lambda n: {"input_prefix": digits(n), "input_suffix": ""}, "digits", 4_000_000, 1_000_000
    ),
    "embed": Case(
        "/v1/embeddings", lambda n: {"input": prose(n), "truncate": True}, "characters", 4_000_000, 8 << 20, "embed"
    ),
    "embed-batch": Case("/v1/embeddings", texts, "characters", 4_000_000, model="embed"),
    "rerank": Case(
        "/v1/rerank",
        lambda n: {"query": prose(n), "documents": [prose(n)], "truncate": True},
        "characters",
        4_000_000,
        8 << 20,
        "rerank",
    ),
    # JSON
    "arrays": Case(CHAT, metadata(b"[]"), "arrays", 10_000_000, MAX_CONTAINERS - _SPARE),
    "numbers": Case(CHAT, metadata(b"0.12345678901"), "numbers", 10**6, MAX_VALUES - _SPARE),
    "long-numbers": Case(CHAT, metadata(b"9" * MAX_DIGITS), "numbers", 6000, _BODY // (MAX_DIGITS + 1)),
    "keys": Case(
        CHAT, lambda n: user("Hi") | dict.fromkeys(map(str, range(n)), 1), "keys", 100_000, MAX_STRINGS - _SPARE
    ),
    "messages": Case(
        COUNT,
        lambda n: {"messages": [*user("Hi")["messages"], {"role": "assistant", "content": "Hi"}] * (n // 2)},
        "messages",
        10_000,
        MAX_STRINGS // 4 - _SPARE,
    ),
    "tools": Case(COUNT, tools, "tools", 5_000, MAX_CHAT_VALUES // 9 - _SPARE),
    "arguments": Case(CHAT, arguments, "arrays", 10_000_000, MAX_CONTAINERS - 1000),
    "schema-text": Case(
        CHAT, lambda n: user("Hi", guided_json=repeated({"a": "ITEMS"}, b"[]", n).decode()), "arrays", 10_000_000
    ),
    "input-embeds": Case(
        COMPLETIONS,
        lambda n: repeated({"input_embeds": "ITEMS", "max_tokens": 1}, b"[%b1]" % (b"0.123456789," * (HIDDEN - 1)), n),
        "positions",
        2_000,
        MAX_VALUES // HIDDEN - _SPARE,
    ),
    # Images
    "png": Case(CHAT, blank_pngs(64), "images of 64 MP", 2, model="vision"),
    "images": Case(CHAT, blank_pngs(1), "images of 17 tiles", 4, 7, "vision"),
    "jpeg": Case(CHAT, photo("JPEG"), "MP", 12, 50, "vision"),
    "jpeg-progressive": Case(CHAT, photo("JPEG", progressive=True), "MP", 12, 63, "vision"),
    "webp": Case(CHAT, photo("WEBP", method=0), "MP", 12, 15, "vision"),
    # The engine
    "logit-bias": Case(
        COMPLETIONS, lambda n: choices(n, logit_bias=dict.fromkeys(range(VOCAB), 1)), "choices", MAX_CHOICES // 10
    ),
    "stops": Case(COMPLETIONS, stops, "choices", MAX_CHOICES // 10),
    "enum": Case(COMPLETIONS, enum, "values, n: 48", 50_000),
    "prompt-choices": Case(COMPLETIONS, lambda n: choices(n, prompt=[1000] * 8000), "choices", MAX_CHOICES // 10),
    "embeds-choices": Case(
        COMPLETIONS,
        lambda n: {"input_embeds": [[0.5] * HIDDEN] * 3000, "max_tokens": 1, "n": n},
        "choices",
        MAX_CHOICES // 10,
    ),
    "echo": Case(COMPLETIONS, lambda n: choices(1, prompt=[1000] * n, echo=True, logprobs=20), "tokens", 3000, 12_000),
    "hidden-states": Case(
        COMPLETIONS, lambda n: choices(n, prompt=[1000] * 310, return_hidden_states=True), "choices", 100
    ),
    "regex": Case(COMPLETIONS, lambda n: choices(1, regex="(?i)" + r"\W" * (n // 2)), "characters", 100_000, 16_000),
    "ambiguous-grammar": Case(
        COMPLETIONS, lambda n: choices(n, grammar="start: s\ns: s s | s s s | /[a-z ]/", max_tokens=12), "choices", 1
    ),
    "regex-repeats": Case(
        COMPLETIONS, lambda n: choices(n, regex="[bc](a{1000}){1000}{100}", max_tokens=12), "choices", 1
    ),
    "const": Case(COMPLETIONS, lambda n: choices(2, json_schema={"const": "ab " * (n // 3)}), "characters", 90_000),
    "gbnf": Case(COMPLETIONS, alternatives, "alternatives", 9_000),
    "penalties": Case(COMPLETIONS, penalties, "choices", MAX_CHOICES // 10),
    "chat-logprobs": Case(CHAT, chat_logprobs, "choices of 12 tokens", 101),
    "saved-reply": Case(CHAT, chat_logprobs, "choices of 12 tokens", 101, idempotent=True),
    "echo-choices": Case(COMPLETIONS, lambda n: choices(n, prompt=[1000] * 2000, echo=True), "choices", 100),
    "scored-ids": Case(
        COMPLETIONS,
        lambda n: choices(1, max_tokens=n, ignore_eos=True, token_ids_logprob=list(range(4096))),
        "tokens",
        490,
    ),
}
