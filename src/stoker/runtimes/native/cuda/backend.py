"""The CUDA backend, which runs a graph on one NVIDIA GPU."""

import numpy as np
from numpy.typing import NDArray

from stoker.graph.graph import Graph
from stoker.runtimes.native.cuda.device import open_device
from stoker.runtimes.native.cuda.driver import Gpu
from stoker.runtimes.native.cuda.kv import CudaKVStorage
from stoker.runtimes.native.cuda.program import CudaProgram
from stoker.runtimes.native.cuda.sampler import CudaSampler


class CudaBackend:
    def __init__(self, gpu: Gpu) -> None:
        gpu.check_capability()
        self.device = open_device(gpu)
        self.sample = CudaSampler(self.device)

    def compile(self, graph: Graph, weights: NDArray[np.uint8]) -> CudaProgram:
        return CudaProgram(self.device, graph, weights)

    def allocate_kv(self, blocks: int, block_bytes: int, slot_bytes: int = 0) -> CudaKVStorage:
        return CudaKVStorage(self.device, blocks, block_bytes, slot_bytes)
