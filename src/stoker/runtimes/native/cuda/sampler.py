"""Samples logits where they are, on the GPU. Only tokens and logprobs come back."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter

import numpy as np

from stoker._kernels import prepare_sample
from stoker.runtimes.native.cuda.compiler import SAMPLER
from stoker.runtimes.native.cuda.device import Device, DeviceArray, Packer, Workspace
from stoker.runtimes.native.cuda.driver import Launch
from stoker.runtimes.sampling import NOT_FINITE, Ids, Logits, Sample, SampleRequest

# These are `SamplerParams` of csrc/common/draw.h, and the rest of `SampleRequest` of csrc/cuda/sampler.cu.
_PARAMS = itemgetter(
    *("temperature", "top_p", "min_p", "typical_p", "tfs_z", "top_n_sigma"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("dry_multiplier", "dry_base", "xtc_probability", "xtc_threshold", "dynatemp_range", "dynatemp_exponent"),
    *("top_k", "repeat_last_n", "dry_allowed_length", "dry_penalty_last_n"),
)
_REQUEST = struct.Struct("<15d4q2Q8Q8i")
_NO_DRAW = (0,) * 21
_EDIT = np.dtype([("token", "<i4"), ("amount", "<f4")])
_BATCH_ROWS = 64  # Each row of a launch has scratch memory, of up to 20 bytes for each logit.


class CudaSampler:
    """Implements `Runtime.sample`."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._kernel = device.kernel(SAMPLER, "sample")
        self._workspace = Workspace()

    def __call__(self, requests: Sequence[SampleRequest]) -> list[Sample]:
        batches = (requests[first : first + _BATCH_ROWS] for first in range(0, len(requests), _BATCH_ROWS))
        return [sample for batch in batches for sample in self._sample(batch)]

    def _sample(self, requests: Sequence[SampleRequest]) -> list[Sample]:
        packer = Packer(len(requests) * _REQUEST.size)
        self._uploaded: list[object] = []  # This keeps a logit processor's rows alive.
        layouts = []  # for each request: where its result starts, its `top`, and where its result ends
        scratch_bytes = words = 0
        for index, request in enumerate(requests):
            draw, scoring = request
            edits = [*prepare_sample(request), b"", b""]
            if draw:
                assert not draw.first_timestamp  # A speech model runs on the CPU.
                edits[2:] = _pack_edits(draw.bias_ids, draw.bias_values), _pack_edits(draw.banned, -np.inf)
            size = len(part.logits) if (part := draw or scoring) else 0
            token, top, ids = scoring[1:] if scoring else (0, 0, None)
            top, id_count = min(top, size), 0 if ids is None else len(ids)
            edited_bytes = 8 * -(-size // 2)
            _REQUEST.pack_into(
                packer.data,
                index * _REQUEST.size,
                *((*_PARAMS(draw.params), draw.seed, draw.position) if draw else _NO_DRAW),
                *(self._address(part.logits) if part else 0 for part in (draw, scoring)),
                *map(packer.add, (draw and draw.allowed, b"".join(edits), ids)),
                *(4 * words, scratch_bytes, scratch_bytes + edited_bytes),
                *accumulate(len(one) // _EDIT.itemsize for one in edits),
                *(size, token, top, id_count),
            )
            scratch_bytes += edited_bytes + (8 << (size - 1).bit_length())
            layouts.append((words, top, words := words + 2 + 2 * top + id_count))
        sizes = {"requests": len(packer.data), "results": 4 * words, "scratch": scratch_bytes}
        areas = [self._workspace.reserve(name, size) for name, size in sizes.items()]
        self._device.upload(areas[0], bytes(packer.data))
        self._device.launch(Launch(self._kernel, (len(requests), 1, 1), tuple(areas)))
        self._device.download(areas[1], results := np.empty(words, np.int32))
        ints, floats = results.tolist(), results.view(np.float32).tolist()
        samples = []
        for request, (start, top, end) in zip(requests, layouts, strict=True):
            if request.scoring is None or ints[start] == NOT_FINITE:
                samples.append(Sample(ints[start], 0.0, [], [], []))
                continue
            ids_end, top_end = start + 2 + top, start + 2 + 2 * top
            lists = ints[start + 2 : ids_end], floats[ids_end:top_end], floats[top_end:end]
            samples.append(Sample(ints[start], floats[start + 1], *lists))
        return samples

    def _address(self, logits: Logits | DeviceArray) -> int:
        if isinstance(logits, DeviceArray):
            return logits.address
        self._uploaded.append(held := self._device.allocate_from(logits))
        return held.address


def _pack_edits(tokens: Ids | None, amounts: Logits | float | None) -> bytes:
    if tokens is None:
        return b""
    edits = np.empty(len(tokens), _EDIT)
    edits["token"], edits["amount"] = tokens, amounts
    return edits.tobytes()
