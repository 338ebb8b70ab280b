"""Runs messages with images through an engine in this process."""

from msgspec.structs import replace

from stoker.wire.requests import from_message
from tests.images.test_prompts import sent
from tests.wire.test_absurd_messages import engine_of


def engine_for(path, **options):
    weights = {} if path.suffix == ".gguf" else {"weights": "bf16"}
    return engine_of(
        path, **weights | {"context": 1024, "kv_memory": 1 << 25, "disk_cache": 0, "speculate": "off"} | options
    )


def engine_request(input_processor, messages, **keywords):
    scored = {"seed": 1, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    return replace(from_message(sent(input_processor, messages, **scored | keywords)), created_time=0)
