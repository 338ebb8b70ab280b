"""Compares Stoker with llama.cpp on files of each GGUF weight type. Needs torch and transformers.

Speed is measured on six layers of SmolLM2-1.7B's shapes, with random blocks. Error is measured on SmolLM2-135M in Q8_0,
with eight down projections quantized to the type by llama.cpp. The other matrices' row lengths are not multiples of
256, and the IQ types are slow to quantize.
"""

import argparse
import ctypes
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import gguf
import llama_cpp
import numpy as np

from benchmarks.peers import PeerProcess
from benchmarks.random_gguf import LLAMA_SHAPES, ShapesOnly
from benchmarks.served import Served
from benchmarks.speed import positive, print_row
from stoker.hardware import default_threads
from stoker.models.hub.locate import locate
from stoker.models.tensors import FLOAT_TYPES, QUANT_BLOCKS
from stoker.runtimes.native.self_test.data import random_matrix
from stoker.workloads import WORKLOADS, Workload
from tests.checkpoints import write_gguf
from tests.runtimes.native.families.gguf_writer import convert, plain_vocabulary, write

TYPES = ["MXFP4", "Q3_K", "Q2_K", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"]
_SHAPE = LLAMA_SHAPES["SmolLM2-1.7B"] | {"num_hidden_layers": 6, "vocab_size": 4096}
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUANTIZED = [f"blk.{layer}.ffn_down.weight" for layer in range(4, 28, 3)]


def write_random(kind, file):
    metadata, tensors = convert(_SHAPE, ShapesOnly(_SHAPE))

    def encode(values, kind):
        return values if values.ndim == 1 else random_matrix("", kind.name, *values.shape)

    return write(file, metadata | plain_vocabulary(_SHAPE["vocab_size"]), tensors, kind, encode)


def speed_ratios(file, threads, repeats):
    """Returns Stoker's rates of decode and prefill over llama.cpp's, as medians of alternating runs."""
    with (
        Served(file, "--runtime", "native", "--device", "cpu", "--threads", threads, "--speculate", "off") as ours,
        PeerProcess("llama.cpp", file, threads) as theirs,
    ):

        def ratio(workload, repeat):
            first, second = (engine.measure(workload, _SHAPE["vocab_size"], repeat) for engine in (ours, theirs))
            return first / second

        ratio(Workload("the warm-up", 1, 40, 4, "output"), 0)
        return [median(ratio(WORKLOADS[name], repeat) for repeat in range(repeats)) for name in ("decode", "prefill")]


def quantize(values, kind):
    """Quantizes with ggml. Its IQ types need an importance for each column, and here all are equal."""
    rows, columns = values.shape
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    importance = np.ones(columns, np.float32)
    function = llama_cpp.llama_cpp._lib.ggml_quantize_chunk
    function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    function(kind, values.ctypes.data, blocks.ctypes.data, 0, rows, columns, importance.ctypes.data)
    return blocks


class ErrorMeter:
    def __init__(self, folder):
        from benchmarks import accuracy  # It imports torch.

        self._accuracy = accuracy
        source = gguf.GGUFReader(write_gguf(locate(_MODEL).path, folder / "source.gguf", "F32"))
        self._metadata = {key: field.contents() for key, field in source.fields.items() if not key.startswith("GGUF.")}
        self._tensors = {tensor.name: tensor.data for tensor in source.tensors}
        encode = accuracy.AutoTokenizer.from_pretrained(_MODEL).encode
        self._prompts = [encode(text)[: accuracy.TOKENS_PER_TEXT] for text in accuracy.TEXTS]
        self._expected = np.array(accuracy.reference_logprobs(_MODEL, self._prompts))

    def errors(self, kind, file, threads):
        """Returns Stoker's and llama.cpp's mean logprob error against fp32 transformers."""
        kinds = {name: kind if name in _QUANTIZED else "Q8_0" for name in self._tensors}
        with ThreadPoolExecutor(threads) as pool:

            def encode(values, kind):
                if values.ndim == 1:
                    return values
                return np.concatenate([*pool.map(lambda rows: quantize(rows, kind), np.array_split(values, threads))])

            write(file, self._metadata, self._tensors, kinds, encode)
        ours = self._accuracy.stoker_logprobs(file, self._prompts, runtime="native", device="cpu")
        theirs = self._accuracy.llamacpp_logprobs(file, self._prompts)
        return [np.abs(found - self._expected).mean() for found in (ours, theirs)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", choices=sorted(QUANT_BLOCKS.keys() - FLOAT_TYPES), default=TYPES)
    parser.add_argument("--only", choices=("error", "speed"))
    parser.add_argument("--threads", type=positive(int), default=default_threads())
    parser.add_argument("--repeats", type=positive(int), default=3)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        os.environ["STOKER_HOME"] = name  # The packed weights are of no later use.
        folder = Path(name)
        meter = None if arguments.only == "speed" else ErrorMeter(folder)
        print_row("Type", "Stoker's error", "llama.cpp's error", "Error ratio", "Decode ratio", "Prefill ratio")
        for kind in arguments.types:
            errors, speeds = ["-"] * 3, ["-"] * 2
            if meter:
                ours, theirs = meter.errors(kind, folder / f"real-{kind}.gguf", arguments.threads)
                errors = [f"{ours:.4f}", f"{theirs:.4f}", f"{ours / theirs:.2f}"]
            if arguments.only != "error":
                file = write_random(kind, folder / f"random-{kind}.gguf")
                speeds = [f"{ratio:.2f}" for ratio in speed_ratios(file, arguments.threads, arguments.repeats)]
            print_row(kind, *errors, *speeds)
            for file in folder.glob(f"*-{kind}.gguf"):
                file.unlink()


if __name__ == "__main__":
    main()
