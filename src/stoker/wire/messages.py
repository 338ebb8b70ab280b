"""TokenSpeed's request and output messages. The order of fields is the protocol: never reorder, remove or add one."""

from operator import attrgetter
from typing import Any

from msgspec import Struct, structs

from stoker.protocol.engine import Load
from stoker.wire.tensors import Tensor

ADD = b"\x00"
ABORT = b"\x01"
CONTROL = b"\x02"
ENGINE_DEAD = b"ENGINE_CORE_DEAD"


class SamplingParams(Struct, array_like=True, kw_only=True):
    """`ebnf` takes GBNF or llguidance's Lark, in which a control token is written `<[id]>`."""

    max_new_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    json_schema: str | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    no_stop_trim: bool = False
    thinking_budget: int | None = None
    custom_params: dict[str, Any] | None = None
    stream_interval: int | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    logprobs: int | None = None
    n: int = 1
    stop_strs: str | list[str] | None = None
    stop_str_max_len: int = 0
    is_normalized: bool = False

    @property
    def stop_strings(self) -> list[str]:
        given = self.stop_strs if self.is_normalized else self.stop
        return [stop for stop in ([given] if isinstance(given, str) else given or ()) if stop]


class SessionParams(Struct, array_like=True, kw_only=True):
    id: str | None = None
    rid: str | None = None
    offset: int | None = None
    replace: bool | None = None


class MediaItem(Struct, array_like=True, kw_only=True):
    """A Stoker engine takes an image as a `feature` of [tiles, channels, height, width], one tile for each offset."""

    modality: int
    hash: int | None = None
    pad_value: int | None = None
    offsets: list[tuple[int, int]] | None = None  # first and last position, both inclusive
    feature: Tensor | None = None
    feature_shm: dict[str, Any] | None = None
    model_specific_data: dict[str, Tensor] = {}
    encoded: Tensor | None = None
    encoded_deepstack: Tensor | None = None
    encode_handshake: dict[str, Any] | None = None


class MultimodalInputs(Struct, array_like=True, kw_only=True):
    mm_items: list[MediaItem]
    im_token_id: int | None = None
    video_token_id: int | None = None
    mrope_positions: Tensor | None = None
    mrope_position_delta: Tensor | None = None
    mrope_position_delta_scalar: int | None = None
    mrope_position_delta_repeated_cache: Tensor | None = None


class GenerateRequest(Struct, array_like=True, kw_only=True, tag="TokenizedGenerateReqInput"):
    rid: str | list[str] | None = None
    http_worker_ipc: str | None = None
    input_text: str | None = None
    input_ids: list[int] | None = None
    sampling_params: SamplingParams
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    token_ids_logprob: list[int] | None = None
    stream: bool = False
    input_embeds: list[list[float]] | None = None
    session_params: SessionParams | None = None
    custom_logit_processor: str | None = None
    return_hidden_states: bool = False
    created_time: float = 0.0
    bootstrap_host: str | None = None
    bootstrap_port: int | None = None
    bootstrap_room: int | None = None
    input_multi_ids: list[list[int]] | None = None
    input_extra_infos: list[dict[str, Any]] | None = None
    input_ids_unpadded: list[int] | None = None
    multimodal_inputs: MultimodalInputs | None = None
    validation_error: str | None = None
    data_parallel_rank: int | None = None


class OutputBatch(Struct, array_like=True, kw_only=True, tag="BatchTokenIDOutSlim"):
    """One step's output, with a column for each field of `Row`."""

    rids: list[str]
    output_ids: list[list[int]]
    finished_reasons: list[str]
    prompt_tokens: list[int]
    completion_tokens: list[int]
    cached_tokens: list[int]
    output_token_logprobs_val: list[list[float]]
    output_token_logprobs_idx: list[list[int]]
    engine_index: int = 0
    num_running: int = 0
    num_waiting: int = 0
    kv_active_pages: int = 0
    kv_total_pages: int = 0
    finish_reason_details: list[dict[str, Any] | None] = []
    spec_verify_ct: list[int] = []
    accept_draft_tokens: list[float | None] = []
    input_token_logprobs_val: list[list[float | None]] = []
    input_token_logprobs_idx: list[list[int]] = []
    input_top_logprobs_val: list[list[list[float] | None]] = []
    input_top_logprobs_idx: list[list[list[int] | None]] = []
    output_top_logprobs_val: list[list[list[float]]] = []
    output_top_logprobs_idx: list[list[list[int]]] = []


class Row(Struct, kw_only=True, gc=False):
    """One request's part of a batch. The fields are in the order of the batch's columns."""

    rid: str
    token_ids: list[int] = []
    finish_reason: str = ""  # "" while running, else "stop", "length" or "abort"
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    logprobs: list[float] = []
    logprob_ids: list[int] = []
    finish_details: dict[str, Any] | None = None
    verify_rounds: int = 0
    mean_accepted: float | None = None
    prompt_logprobs: list[float | None] = []
    prompt_logprob_ids: list[int] = []
    prompt_top_logprobs: list[list[float] | None] = []
    prompt_top_ids: list[list[int] | None] = []
    top_logprobs: list[list[float]] = []
    top_ids: list[list[int]] = []


_COLUMNS = [name for name in OutputBatch.__struct_fields__ if name not in Load.__struct_fields__]
_columns_of = attrgetter(*_COLUMNS)


def to_batch(rows: list[Row], load: Load) -> OutputBatch:
    columns: Any = map(list, zip(*map(structs.astuple, rows), strict=True))
    return OutputBatch(**dict(zip(_COLUMNS, columns, strict=True)), **structs.asdict(load))


def to_rows(batch: OutputBatch) -> list[Row]:
    """Raises ValueError if the columns are uneven."""
    filled = {field: values for field, values in zip(Row.__struct_fields__, _columns_of(batch), strict=True) if values}
    if filled and not batch.rids:
        raise ValueError("a batch has rows without ids")
    return [Row(**dict(zip(filled, values, strict=True))) for values in zip(*filled.values(), strict=True)]
