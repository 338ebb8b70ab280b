"""The handshake's messages, and their conversion to and from an `EngineSpec`."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType

from stoker.protocol.engine import EngineInfo, EngineSpec
from stoker.protocol.request import MAX_TOP_LOGPROBS
from stoker.wire.messages import OutputBatch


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


class WireCapabilities(Struct, kw_only=True):
    """The parts of the wire that an engine supports. Older engines leave this out."""

    wire_revision: int = 1
    request_types: list[str] = []
    output_columns: list[str] = []
    finish_detail_keys: list[str] = []
    max_top_logprobs: int = 0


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


def to_registration(spec: EngineSpec, rank: int) -> Registration:
    return Registration(
        max_model_len=spec.context,
        num_gpu_blocks=spec.kv_tokens // spec.block_tokens,
        prefix_granularity=spec.block_tokens,
        dtype="float16",
        vllm_version=spec.version,
        data_parallel_rank=rank,
        max_num_seqs=spec.max_running,
        max_num_batched_tokens=spec.step_tokens,
        instance_id=spec.model_name,
        kv_cache_size_tokens=spec.kv_tokens or None,
        kv_cache_max_concurrency=spec.kv_tokens / spec.context or None,
        capabilities=WireCapabilities(
            request_types=["add", "abort", "control"],
            output_columns=list(OutputBatch.__struct_fields__),
            finish_detail_keys=["type", "matched", "length", "message", "err_type", "status_code"],
            max_top_logprobs=MAX_TOP_LOGPROBS,
        ),
        stoker=spec.info or UNSET,
    )


def from_registration(registration: Registration) -> EngineSpec:
    capabilities = registration.capabilities or WireCapabilities()
    columns = capabilities.output_columns
    return EngineSpec(
        model_name=registration.instance_id,
        version=registration.vllm_version,
        context=registration.max_model_len,
        max_running=registration.max_num_seqs,
        kv_tokens=registration.kv_cache_size_tokens or registration.num_gpu_blocks * registration.prefix_granularity,
        info=registration.stoker or None,
        max_top_logprobs=capabilities.max_top_logprobs if "output_top_logprobs_val" in columns else 0,
        prompt_logprobs="input_token_logprobs_val" in columns,
        prompt_top_logprobs="input_top_logprobs_val" in columns,
    )
