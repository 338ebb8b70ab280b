"""The maps with which an engine and a frontend meet."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType


class Greeting(Struct):
    status: str
    local: bool = True
    headless: bool = True
    parallel_config_hash: str | None = None


class Addresses(Struct):
    inputs: list[str]
    outputs: list[str]
    coordinator_input: str | None = None
    coordinator_output: str | None = None
    frontend_stats_publish_address: str | None = None


class Init(Struct):
    addresses: Addresses
    parallel_config: dict[str, Any] = {}


Role = Literal["both", "prefill", "decode"]


class WireCapabilities(Struct, kw_only=True):
    """Which parts of the wire an engine speaks. Older engines do not say."""

    wire_revision: int = 1
    request_types: list[str] = []
    output_columns: list[str] = []
    finish_detail_keys: list[str] = []
    max_top_logprobs: int = 0


class EngineInfo(Struct, kw_only=True):
    """What a Stoker engine adds to its registration. Having one means that it reads `Extras`.

    The features are among: generate, embed, rerank, images, input_embeds, hidden_states, mtp, state_export and exact.
    """

    runtime: str = ""
    device: str = "cpu"
    features: list[str] = []
    vocab_size: int = 0
    kv_memory: int = 0  # the value of that option which gives the same context again
    weights: str = ""  # a digest of the files' bytes; a frontend's own children leave it out
    fingerprint: str = ""  # engines with the same one can exchange KV, and give the same bits if they are exact
    role: Role = "both"
    bootstrap_host: str | None = None  # where a prefill engine hands out its pages
    bootstrap_port: int | None = None


class Registration(Struct, kw_only=True):
    max_model_len: int = 0
    num_gpu_blocks: int = 0
    prefix_granularity: int = 0
    dp_stats_address: str | None = None
    dtype: str = "bfloat16"
    multimodal_encoder_dtype: str | None = None
    vllm_version: str = ""
    world_size: int = 1
    data_parallel_size: int = 1
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    decode_context_parallel_size: int = 1
    data_parallel_rank: int = 0
    max_num_seqs: int = 0
    max_num_batched_tokens: int = 0
    instance_id: str = ""
    kv_cache_size_tokens: int | None = None
    kv_cache_max_concurrency: float | None = None
    kv_events_config: dict[str, Any] | None = None
    capabilities: WireCapabilities | UnsetType | None = UNSET
    stoker: EngineInfo | UnsetType = UNSET
