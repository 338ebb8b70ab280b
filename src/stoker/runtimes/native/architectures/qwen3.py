"""Qwen3: each head of the queries and keys is normalized."""

from stoker.models.families.config import Size
from stoker.runtimes.native.architectures import llama, qwen2
from stoker.runtimes.native.layers.attention import Attention
from stoker.runtimes.native.layers.builder import Blocks


class Config(qwen2.Config, kw_only=True):
    head_dim: Size | None = 128


def describe(blocks: Blocks[Config]) -> int:
    return llama.describe(blocks, project=Attention.project_and_normalize)
