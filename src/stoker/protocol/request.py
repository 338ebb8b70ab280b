"""What the frontend asks of an engine."""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from msgspec import Struct, field

from stoker.protocol.sampling import SamplerParams

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_TOP_LOGPROBS = 20
MAX_SCORED_IDS = 4096
# A tile is encoded in one step, whose time grows with the square of its tokens.
MAX_TILE_TOKENS = 2048
ADAPTER_SALT = "\0adapter:"  # No cache salt may begin with this.

Priority = Literal["interactive", "completion", "agent", "background"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)  # The highest comes first.
DEFAULT_PRIORITY: Priority = "agent"

GrammarKind = Literal["json_schema", "regex", "ebnf", "structural_tag"]


class Grammar(NamedTuple):
    """The kind `ebnf` is GBNF or llguidance's Lark, in which a control token is written `<[id]>`."""

    kind: GrammarKind
    text: str


class ReasoningMarkers(Struct):
    """The markers are matched on the output's text, with control tokens spelled out."""

    open: str
    close: str
    opened: bool  # The prompt ends inside the reasoning.
    closing_ids: list[int]  # The engine forces these once the thinking budget is spent.


class LogprobParams(NamedTuple):
    top: int = 0  # alternatives for each token
    prompt_start: int = -1  # The prompt is scored from this position on, or not at all if it is -1.
    token_ids: list[int] | None = None  # These are scored at every position.


class ImageTiles(NamedTuple):
    hash: int
    offsets: list[tuple[int, int]]  # each tile's first and last position in the prompt
    pixels: "NDArray[np.float32] | NDArray[np.uint8]"  # [tiles, channels, height, width]
    # For 8-bit pixels, which take a quarter of the memory: [channels, 256], the encoder's input for each value.
    levels: "NDArray[np.float32] | None" = None


class Adapter(NamedTuple):
    """A LoRA adapter's files, and the hash that their content must have."""

    path: str
    digest: str


def prefix_salt(cache_salt: str, adapter: Adapter | None) -> str:
    """Returns the salt of the KV blocks, which differ between adapters."""
    return f"{ADAPTER_SALT}{adapter.digest}:{cache_salt}" if adapter else cache_salt


class KVTransfer(NamedTuple):
    """The address of a prefill engine, and the random number under which it serves one request's KV blocks."""

    host: str | None
    port: int | None
    transfer_id: int


class SessionTurn(NamedTuple):
    """The earlier turn to continue, in a session that the engine keeps for another project's frontend."""

    id: str
    rid: str | None = None
    offset: int | None = None
    replace: bool | None = None


class _Request(Struct, kw_only=True):
    rid: str
    prompt_ids: list[int]
    priority: Priority = DEFAULT_PRIORITY
    created_time: float = 0.0  # Unix seconds
    data_parallel_rank: int | None = None


class PoolingRequest(_Request, kw_only=True):
    """Asks for one input's vector. The wire has no group id, so an equal `created_time` groups the inputs of a call."""

    second_segment: int = 0  # where the second text of a pair begins


class GenerationRequest(_Request, kw_only=True):
    """Asks for one choice of a reply."""

    cache_salt: str = ""  # Only requests with the same salt share cached prefixes and drafts.
    adapter: Adapter | None = None
    more_choices: bool = False  # Another choice of the same reply follows, and holds many of the same objects.
    # A resumed request brings its earlier output. That counts towards limits, penalties and the grammar.
    output_ids: list[int] = []
    images: list[ImageTiles] = []
    input_embeds: list[list[float]] | None = None  # With these, `prompt_ids` may be empty.
    # One window of 16 kHz mono samples, for a speech model. `prompt_ids` then begins with a placeholder for each of
    # the model's audio positions.
    audio: "NDArray[np.float32] | None" = None

    sampler: SamplerParams = field(default_factory=SamplerParams)  # A field that is left out has its default.
    seed: int | None = None
    logit_bias: dict[int, float] = {}
    custom_logit_processor: str | None = None
    custom_params: dict[str, Any] = {}  # for that processor
    grammar: Grammar | None = None
    thinking_budget: int | None = None
    reasoning: ReasoningMarkers | None = None

    max_tokens: int | None = None
    min_tokens: int = 0
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    start_by: float | None = None  # A request that has not started by this Unix time expires.

    logprobs: LogprobParams | None = None
    return_hidden_states: bool = False
    return_progress: bool = False  # The engine reports how much of the prompt it has computed.
    kv_transfer: KVTransfer | None = None

    # Stoker's frontend leaves these three unset.
    stop: list[str] = []
    stream_interval: int | None = None
    session: SessionTurn | None = None

    @property
    def prefix_salt(self) -> str:
        return prefix_salt(self.cache_salt, self.adapter)

    def prefill_only(self, rid: str) -> "GenerationRequest":
        """Returns a request that computes the same KV blocks and generates nothing."""
        kept = (
            "prompt_ids", "output_ids", "images", "input_embeds", "priority", "cache_salt", "created_time", "start_by",
            "kv_transfer", "session", "adapter", "audio",
        )  # fmt: skip
        return GenerationRequest(rid=rid, max_tokens=0, **{name: getattr(self, name) for name in kept})


EngineRequest = GenerationRequest | PoolingRequest
