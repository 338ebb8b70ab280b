"""The same few kernel calls on this processor's instruction sets, and on NEON under qemu."""

import itertools
import subprocess

import numpy as np

from stoker._kernels import BLOCK_TOKENS, Device, Program, Weights
from stoker.runtimes.native.weights.packing import interleave


def padded(array, axis):
    return np.pad(array, [(0, -size % 32 if i == axis else 0) for i, size in enumerate(array.shape)])


def pack_rows(rows, format):
    return interleave(padded(rows.view(np.uint8), 0), format)


def angles(count, frequencies):
    return np.arange(count, dtype=np.float32)[:, None] * frequencies


def shuffled_pages(tokens):
    return np.random.default_rng(0).permutation(-(-tokens // BLOCK_TOKENS)).astype(np.int32)


def horizons(count, bidirectional):
    """The last key that each query sees."""
    last = np.arange(count, dtype=np.int32)
    for tokens in bidirectional:
        last[tokens] = tokens[-1]
    return last


class Local:
    """Feeds arrays to a program as rows of float embeddings."""

    def __init__(self, isa, threads=2):
        self.device = Device(isa, threads)

    def matmul(self, packed, format, rows, x):
        program = Program(self.device)
        (result,) = program.linear(feed(program, x), [Weights(packed, format, rows, x.shape[1])])
        return _run(program, result, len(x))

    def dequantize(self, packed, format, rows, columns):
        program = Program(self.device)
        return _run(program, program.embed(Weights(packed, format, rows, columns)), rows)

    def feed_forward(self, gate, up, x, norm):
        program = Program(self.device)
        normed = program.rms_norm(feed(program, x), norm, 1e-5)
        return _run(program, program.gated(normed, floats(gate), floats(up), "silu"), len(x))

    def encoder_feed_forward(self, up, x, weight, bias):
        program = Program(self.device)
        normed = program.layer_norm(feed(program, x), weight, bias, 1e-5)
        return _run(program, program.linear(normed, [floats(up)], "erf_gelu")[0], len(x))

    def attention(self, q, k, v, frequencies, bits, chunks, bidirectional=()):
        """The tokens of each range in `bidirectional` see each other. No chunk ends inside one."""
        count, _, size = q.shape
        program = Program(self.device)
        inputs = [feed(program, array.reshape(count, -1)) for array in (q, k, v)]
        program.input_embeds(program.zeros(1))
        cache = program.kv_cache(k.shape[1], size, bits)
        result = program.attend(cache, *inputs, program.rope_table(frequencies, 1), size**-0.5)
        pages = shuffled_pages(count)
        pool = np.full((len(pages), program.block_bytes), 0xFF, np.uint8)  # NaN wherever nothing was written
        outputs = []
        for start, end in itertools.pairwise(itertools.accumulate(chunks, initial=0)):
            input_embeds = [
                (r.start - start, np.zeros((len(r), 1), np.float32), True) for r in bidirectional if start <= r[0] < end
            ]
            sequence = (end - start, start, pages, None, 0, 0)
            outputs.append(program.run(result, range(start, end), [sequence], [], pool, input_embeds).copy())
        return np.concatenate(outputs).reshape(q.shape)


def floats(matrix):
    return Weights(pack_rows(matrix, "F32"), "F32", *matrix.shape)


def feed(program, x):
    return program.embed(floats(x))


def _run(program, result, count):
    no_pages = np.zeros(0, np.int32)
    return program.run(result, range(count), [(count, 0, no_pages, None, 0, 0)], [], np.zeros((1, 4), np.uint8)).copy()


class Emulated:
    def __init__(self, command):
        self._command = command

    def _call(self, arguments, arrays, width):
        data = b"".join(array.nbytes.to_bytes(8, "little") + array.tobytes() for array in arrays)
        done = subprocess.run([*self._command, *map(str, arguments)], input=data, stdout=subprocess.PIPE, check=True)
        return np.frombuffer(done.stdout, np.float32).reshape(-1, width + -width % 32)[:, :width]

    def matmul(self, packed, format, rows, x):
        return self._call(["matmul", rows, x.shape[1], format], [packed, padded(x, 1)], rows)

    def dequantize(self, packed, format, rows, columns):
        return self._call(["dequantize", rows, columns, format], [packed], columns)

    def feed_forward(self, gate, up, x, norm):
        arrays = [pack_rows(gate, "F32"), pack_rows(up, "F32"), padded(x, 1), padded(norm, 0)]
        return self._call(["feed_forward", *gate.shape], arrays, len(gate))

    def encoder_feed_forward(self, up, x, weight, bias):
        arrays = [pack_rows(up, "F32"), padded(x, 1), padded(weight, 0), padded(bias, 0)]
        return self._call(["encoder_feed_forward", *up.shape], arrays, len(up))

    def attention(self, q, k, v, frequencies, bits, chunks, bidirectional=()):
        count, heads, size = q.shape
        turned = angles(count, frequencies)
        rotation = np.concatenate([np.cos(turned), np.sin(turned)], axis=1)
        arrays = [padded(array.reshape(count, -1), 1) for array in (q, k, v, rotation)]
        arrays += [shuffled_pages(count), np.array(chunks, np.int32), horizons(count, bidirectional)]
        return self._call(["attention", heads, k.shape[1], size, bits], arrays, heads * size).reshape(q.shape)
