"""The sampler that every runtime uses for logits in the host's memory."""

from collections.abc import Sequence

from stoker._kernels import Device
from stoker.hardware import chosen_isa
from stoker.runtimes.sampling import Sample, SampleRequest


class CpuSampler:
    """Implements `Runtime.sample`."""

    def __init__(self, device: Device) -> None:
        self._device = device

    @classmethod
    def with_threads(cls, threads: int) -> "CpuSampler":
        return cls(Device(chosen_isa(), [(threads, ())]))

    def __call__(self, requests: Sequence[SampleRequest]) -> list[Sample]:
        return list(map(Sample._make, self._device.sample(tuple(requests))))
