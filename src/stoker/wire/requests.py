"""Converts Stoker's requests to `GenerateRequest` and back. A field that it lacks goes in its `custom_params`."""

import hashlib
import math
import sys
from typing import TYPE_CHECKING, Annotated, Any, cast, get_args

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from stoker.checks import checked, require, require_absent
from stoker.errors import RequestError
from stoker.protocol import request as protocol
from stoker.protocol.request import EngineRequest, GenerationRequest, ImageTiles, PoolingRequest
from stoker.protocol.sampling import SAMPLER_DEFAULTS, SAMPLER_FIELDS, SamplerParams, any_set
from stoker.wire.choices import PreviousChoice, Repeated
from stoker.wire.messages import GenerateRequest, MediaItem, MultimodalInputs, SamplingParams, SessionParams
from stoker.wire.tensors import Tensor

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

IMAGE, AUDIO = 1, 3  # a media item's modality
_MEDIA = "multimodal_inputs"
_UNREAD_MEDIA_FIELDS = ("feature_shm", "encoded", "encoded_deepstack", "encode_handshake")
_MAX_STOP_BYTES = 1 << 16
# These fields have the same name and value in a request as on the wire.
_COMMON = ("rid", "created_time")
_GENERATION_ONLY = ("input_embeds", "custom_logit_processor", "return_hidden_states")
_IN_MESSAGE = _COMMON + _GENERATION_ONLY
_IN_PARAMS = ("seed", "stop_token_ids", "ignore_eos", "thinking_budget", "stream_interval")
_IN_EXTRAS = ("start_by", "priority", "cache_salt", "reasoning", "more_choices", "return_progress", "adapter")
_POOLING_EXTRAS = ("priority", "second_segment")
_NOT_FOR_POOLING = (*_GENERATION_ONLY, "return_logprob", "session_params", "bootstrap_room", _MEDIA)
# TokenSpeed's ranges differ from Stoker's for these fields.
_SAMPLER_TYPES = SAMPLER_FIELDS | {
    "temperature": Annotated[float, Meta(ge=0, le=sys.float_info.max)],
    "top_p": Annotated[float, Meta(gt=0, le=1)],
}


class _Extras(Struct, kw_only=True, omit_defaults=True):
    """Stoker's keys in `custom_params`."""

    resumed: Annotated[int, Meta(ge=0)] = 0  # This many of the last `input_ids` are earlier output.
    start_by: float | None = None
    priority: protocol.Priority = protocol.DEFAULT_PRIORITY
    cache_salt: str = ""
    reasoning: protocol.ReasoningMarkers | None = None
    pool: bool = False
    second_segment: Annotated[int, Meta(ge=0)] = 0
    more_choices: bool = False
    repeated_fields: Repeated | None = None
    return_progress: bool = False
    sampler_fields: dict[str, Any] = {}  # those that TokenSpeed lacks
    adapter: protocol.Adapter | None = None


# Only a Stoker engine reads the sampler fields that TokenSpeed lacks.
STOKER_ONLY_SAMPLER_FIELDS = frozenset(SAMPLER_FIELDS) - set(SamplingParams.__struct_fields__)
RESERVED_PARAMS = frozenset(_Extras.__struct_fields__)


def _fields_of(source: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def to_message(
    request: EngineRequest, previous: PreviousChoice | None = None, *, foreign: bool = False
) -> GenerateRequest:
    """A foreign engine reads no `custom_params`, so it takes earlier output as more prompt, under lower limits.

    `previous` is the connection's, if its engine reads `repeated_fields`.
    """
    request, repeated = previous.strip(request) if previous else (request, None)
    if isinstance(request, PoolingRequest):
        params = SamplingParams(max_new_tokens=0, custom_params={"pool": True} | _fields_of(request, _POOLING_EXTRAS))
        return GenerateRequest(**_fields_of(request, _COMMON), input_ids=request.prompt_ids, sampling_params=params)

    ids = request.prompt_ids + request.output_ids
    params = _write_params(request, repeated, foreign)
    message = GenerateRequest(**_fields_of(request, _IN_MESSAGE), input_ids=ids, sampling_params=params, stream=True)
    if request.logprobs:
        message.return_logprob = True
        message.top_logprobs_num, message.logprob_start_len, message.token_ids_logprob = request.logprobs
    if request.kv_transfer:
        message.bootstrap_host, message.bootstrap_port, message.bootstrap_room = request.kv_transfer
    if request.session:
        message.session_params = SessionParams(**request.session._asdict())
    if request.images:
        _write_images(message, ids, request.images)
    if request.audio is not None:
        message.multimodal_inputs = MultimodalInputs(
            mm_items=[MediaItem(modality=AUDIO, feature=Tensor.of(request.audio))]
        )
    return message


def _write_params(request: GenerationRequest, repeated: Repeated | None, foreign: bool) -> SamplingParams:
    fields: dict[str, Any] = _fields_of(request, _IN_PARAMS) | dict(request.sampler)
    own = _Extras(resumed=len(request.output_ids), repeated_fields=repeated, **_fields_of(request, _IN_EXTRAS))
    stoker_only = {name: fields.pop(name) for name in request.sampler if name in STOKER_ONLY_SAMPLER_FIELDS}
    own.sampler_fields = {name: value for name, value in stoker_only.items() if any_set(stoker_only, [name])}
    extras = msgspec.to_builtins(own)
    if request.grammar:
        fields[request.grammar.kind] = request.grammar.text
    spent = len(request.output_ids) if foreign else 0
    return SamplingParams(
        **fields,
        max_new_tokens=None if request.max_tokens is None else max(0, request.max_tokens - spent),
        min_new_tokens=max(0, request.min_tokens - spent),
        stop=request.stop or None,
        custom_params=None if foreign else request.custom_params | extras or None,
        logit_bias={str(token): bias for token, bias in request.logit_bias.items()} or None,
    )


def _write_images(message: GenerateRequest, ids: list[int], images: list[ImageTiles]) -> None:
    """TokenSpeed marks an image's positions with an id that is derived from its hash, beyond any vocabulary."""
    padded = ids.copy()
    items = []
    for image_hash, offsets, pixels, levels in images:
        pad = 1_000_000 + image_hash % 715_494_549
        feature = Tensor(pixels.dtype.name, pixels.shape, pixels.reshape(-1).data.cast("B"))
        item = MediaItem(modality=IMAGE, hash=image_hash, pad_value=pad, offsets=offsets, feature=feature)
        if levels is not None:
            item.model_specific_data = {"levels": Tensor.of(levels)}
        items.append(item)
        for first, last in offsets:
            padded[first : last + 1] = [pad] * (last + 1 - first)
    message.input_ids = padded
    message.input_ids_unpadded = ids
    message.multimodal_inputs = MultimodalInputs(mm_items=items, im_token_id=ids[images[0].offsets[0][0]])


def from_message(message: GenerateRequest, previous: PreviousChoice | None = None) -> EngineRequest:
    """Raises RequestError for what no model could serve. The engine checks the rest."""
    if not isinstance(message.rid, str):
        raise RequestError("rid must be one string", param="rid")
    if message.validation_error:
        raise RequestError(message.validation_error, param="validation_error")
    require_absent(message, ("input_multi_ids", "input_extra_infos"))
    params = message.sampling_params
    custom = params.custom_params or {}
    extras = _read_extras(custom)
    if extras.pool:
        require_absent(message, _NOT_FOR_POOLING, where=" in a pooling request")
        fields = _fields_of(message, _COMMON) | _fields_of(extras, _POOLING_EXTRAS)
        return PoolingRequest(**fields, prompt_ids=message.input_ids or [])

    _check_params(params)
    audio = _read_audio(message.multimodal_inputs)
    ids, images = _read_input(message if audio is None else replace(message, multimodal_inputs=None), extras.resumed)
    prompt_length = len(ids) - extras.resumed
    request = GenerationRequest(
        **_fields_of(message, _IN_MESSAGE) | _fields_of(params, _IN_PARAMS) | _fields_of(extras, _IN_EXTRAS),
        prompt_ids=ids[:prompt_length],
        output_ids=ids[prompt_length:],
        images=images,
        audio=audio,
        sampler=_read_sampler(params, extras),
        logit_bias={_read_token_id(key): bias for key, bias in (params.logit_bias or {}).items()},
        custom_params={key: value for key, value in custom.items() if key not in RESERVED_PARAMS},
        grammar=_read_grammar(params),
        max_tokens=params.max_new_tokens,
        min_tokens=params.min_new_tokens,
        logprobs=_read_logprobs(message),
        kv_transfer=_read_transfer(message),
        stop=params.stop_strings,
        session=_read_session(message.session_params),
    )
    return (previous or PreviousChoice()).restore(request, extras.repeated_fields)


def _read_grammar(params: SamplingParams) -> protocol.Grammar | None:
    kinds = [kind for kind in get_args(protocol.GrammarKind) if getattr(params, kind) is not None]
    if not kinds:
        return None
    require(len(kinds) == 1, kinds[-1], "cannot be combined with another grammar")
    return protocol.Grammar(kinds[0], getattr(params, kinds[0]))


def _read_extras(custom: dict[str, Any]) -> _Extras:
    for name in custom.keys() & _Extras.__struct_fields__:  # One key at a time, so that the refusal can name it.
        try:
            msgspec.convert({name: custom[name]}, _Extras)
        except msgspec.ValidationError as error:
            raise RequestError(f"Invalid custom_params.{name}: {error}", param=f"custom_params.{name}") from None
    return msgspec.convert(custom, _Extras)


def _check_params(params: SamplingParams) -> None:
    max_tokens = math.inf if params.max_new_tokens is None else params.max_new_tokens
    require(max_tokens >= 0, "max_new_tokens", "must not be negative")
    require(0 <= params.min_new_tokens <= max_tokens, "min_new_tokens", "must be from 0 to max_new_tokens")
    require(params.top_k != 0, "top_k", "must be -1 or at least 1")
    require((params.thinking_budget or 0) >= 0, "thinking_budget", "must not be negative")
    require(params.stream_interval is None or params.stream_interval > 0, "stream_interval", "must be at least 1")
    stop_bytes = sum(len(stop.encode()) for stop in params.stop_strings)
    require(stop_bytes <= _MAX_STOP_BYTES, "stop", f"holds at most {_MAX_STOP_BYTES} bytes")
    require(all(map(math.isfinite, (params.logit_bias or {}).values())), "logit_bias", "must hold finite values")
    require(not params.logprobs, "logprobs", "must be nil or 0; use return_logprob")
    require(params.n == 1, "n", "must be 1; send one request per choice")


def _read_sampler(params: SamplingParams, extras: _Extras) -> SamplerParams:
    known = extras.sampler_fields.keys() <= STOKER_ONLY_SAMPLER_FIELDS
    require(known, "custom_params.sampler_fields", "holds a field that this engine lacks")
    given = extras.sampler_fields | msgspec.structs.asdict(params)
    values = {name: checked(given[name], hint, name) for name, hint in _SAMPLER_TYPES.items() if name in given}
    return cast(SamplerParams, SAMPLER_DEFAULTS | values)


def _read_token_id(key: str) -> int:
    require(key.isascii() and key.isdigit() and len(key) < 12, "logit_bias", "must have token ids as its keys")
    return int(key)


def _read_input(message: GenerateRequest, resumed: int) -> tuple[list[int], list[ImageTiles]]:
    """Returns the ids of the prompt and the earlier output without TokenSpeed's pad ids, and the images."""
    ids = list(message.input_ids or ())
    media = message.multimodal_inputs
    unpadded = message.input_ids_unpadded
    require(resumed <= len(ids), "custom_params.resumed", "must leave a prompt")
    if unpadded is not None:
        fits = len(unpadded) == len(ids) if media else unpadded == ids
        require(fits, "input_ids_unpadded", "must equal input_ids, except at the positions of media")
        ids = unpadded
    if not media or not media.mm_items:
        return ids, []

    require_absent(media, ("mrope_positions", "mrope_position_delta", "mrope_position_delta_scalar"), f"{_MEDIA}.")
    images = list(map(_read_image, media.mm_items))
    spans = [(first, last + 1) for image in images for first, last in image.offsets]
    edges = [0, *(edge for span in spans for edge in span), len(ids) - resumed]
    require(edges == sorted(edges), _MEDIA, "must have its offsets in order, apart, and within the prompt")
    if unpadded is None:
        for start, end in spans:
            ids[start:end] = [media.im_token_id or 0] * (end - start)
    return ids, images


def _read_audio(media: MultimodalInputs | None) -> "NDArray[np.float32] | None":
    """A speech model's audio has no offsets, since it always fills the first positions."""
    if not media or [item.modality for item in media.mm_items] != [AUDIO]:
        return None
    (item,) = media.mm_items
    require_absent(item, ("offsets", *_UNREAD_MEDIA_FIELDS), f"{_MEDIA}.", where=" for audio")
    try:
        return _feature_of(item).floats()
    except ValueError as error:
        raise RequestError(f"Invalid {_MEDIA}: {error}", param=_MEDIA) from None


def _read_image(item: MediaItem) -> ImageTiles:
    require(item.modality == IMAGE, _MEDIA, "can hold images or one window of audio, but no video")
    require_absent(item, _UNREAD_MEDIA_FIELDS, f"{_MEDIA}.")
    feature = _feature_of(item)
    table = item.model_specific_data.get("levels")
    try:
        pixels, levels = (feature.octets(), table.floats()) if table else (feature.floats(), None)
    except ValueError as error:
        raise RequestError(f"Invalid {_MEDIA}: {error}", param=_MEDIA) from None
    image_hash = _content_hash(feature, table) if item.hash is None else item.hash % 2**64
    return ImageTiles(image_hash, item.offsets or [], pixels, levels)


def _feature_of(item: MediaItem) -> Tensor:
    return item.feature or Tensor("float32", [0], b"")  # The engine refuses this, and names the right shape.


def _content_hash(feature: Tensor, table: Tensor | None) -> int:
    """The same bytes in another shape, or with other levels, are another image."""
    digest = hashlib.sha256(repr(list(feature.shape[-3:])).encode())
    digest.update(feature.data)
    digest.update(table.data if table else b"")
    return int.from_bytes(digest.digest()[:8])


def _read_logprobs(message: GenerateRequest) -> protocol.LogprobParams | None:
    if not message.return_logprob:
        return None
    top = message.top_logprobs_num
    require(0 <= top <= protocol.MAX_TOP_LOGPROBS, "top_logprobs_num", f"must be from 0 to {protocol.MAX_TOP_LOGPROBS}")
    return protocol.LogprobParams(top, message.logprob_start_len, message.token_ids_logprob)


def _read_transfer(message: GenerateRequest) -> protocol.KVTransfer | None:
    if message.bootstrap_room is None:
        require(not message.bootstrap_host, "bootstrap_host", "needs a bootstrap_room")
        return None
    require(0 <= message.bootstrap_room < 2**64, "bootstrap_room", "must be a number of 64 bits")
    require(0 <= (message.bootstrap_port or 0) < 2**16, "bootstrap_port", "must be a port")
    return protocol.KVTransfer(message.bootstrap_host, message.bootstrap_port, message.bootstrap_room)


def _read_session(params: SessionParams | None) -> protocol.SessionTurn | None:
    if params is None or params.id is None:
        require(params is None or params.rid is None, "session_params", "needs an id beside its rid")
        return None
    return protocol.SessionTurn(params.id, params.rid, params.offset, params.replace)
