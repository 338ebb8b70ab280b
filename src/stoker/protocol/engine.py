"""What an engine reports about itself, and the message that erases tokens from its caches."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

# A child engine that is started with this flag writes the mark to its standard output when it has loaded. It then waits
# for a byte on its standard input before it dials.
HOLD_FLAG = "--hold"
LOADED_MARK = b"\0"

Role = Literal["both", "prefill", "decode"]
_Unsigned = Annotated[int, Meta(ge=0)]


class EngineInfo(Struct, kw_only=True):
    """What only a Stoker engine reports.

    The features are among: generate, embed, rerank, transcribe, images, input_embeds, hidden_states, mtp, lora,
    state_export and exact.
    """

    runtime: str = ""
    device: str = "cpu"
    features: list[str] = []
    vocab_size: int = 0
    # An older engine does not report these three.
    hidden_size: int | UnsetType = UNSET
    reads_repeated_fields: bool | UnsetType = UNSET
    sampler_fields: list[str] | UnsetType = UNSET
    kv_memory: int = 0  # A restart with this value of the option gets the same context.
    weights: str = ""  # A frontend's child processes omit this digest of the files.
    fingerprint: str = ""  # Engines with equal fingerprints can exchange KV, and give equal bits if they are exact.
    role: Role = "both"
    bootstrap_host: str | None = None  # where a prefill engine serves KV blocks
    bootstrap_port: int | None = None


class EngineSpec(Struct, kw_only=True):
    """What any engine reports when it joins a frontend. A limit of 0 is unknown or does not apply."""

    model_name: str = ""
    version: str = ""
    context: int = 0
    max_running: int = 0
    step_tokens: int = 0
    block_tokens: int = 0
    kv_tokens: int = 0
    info: EngineInfo | None = None  # It is None for a foreign (non-Stoker) engine.
    # These say which logprobs a foreign engine can give.
    max_top_logprobs: int = 0
    prompt_logprobs: bool = False
    prompt_top_logprobs: bool = False


class EngineState(Struct, kw_only=True):
    """An engine's queues, cache use and totals since its start. A page is a KV block."""

    running: dict[str, int] = {}  # by priority
    waiting: dict[str, int] = {}
    kv_active_pages: int = 0
    kv_cached_pages: int = 0
    kv_total_pages: int = 0
    disk_cache_bytes: int = 0
    hit_tokens: dict[str, int] = {}  # by tier: memory, disk or transfer
    computed_tokens: int = 0  # Drafts are included.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    viewed_tiles: int = 0  # runs of the vision encoder
    # These count the requests that have a `created_time`, and sum the seconds since then.
    first_tokens: int = 0
    first_token_seconds: float = 0
    finished_requests: int = 0
    request_seconds: float = 0


class Load(Struct, frozen=True, kw_only=True):
    """The figures that an engine sends with each batch of outputs."""

    engine_index: int = 0
    num_running: int = 0
    num_waiting: int = 0
    kv_active_pages: int = 0
    kv_total_pages: int = 0


class Forget(Struct):
    """Drops what is cached of these tokens beyond the first `keep`, except the blocks that other prompts share."""

    token_ids: list[int]
    keep: int = 0
    cache_salt: str = ""
    media: list[tuple[_Unsigned, _Unsigned, _Unsigned]] = []  # each span's first and last position, and content hash
