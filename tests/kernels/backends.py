"""Two backends with the same kernel calls: `Local` runs them on this processor, and `Emulated` under qemu."""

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


def shuffled_block_table(tokens):
    return np.random.default_rng(0).permutation(-(-tokens // BLOCK_TOKENS)).astype(np.int32)


def last_key_pos(count, bidirectional):
    """Returns the position of the last key that each query attends to."""
    last = np.arange(count, dtype=np.int32)
    for tokens in bidirectional:
        last[tokens] = tokens[-1]
    return last


class Local:
    """Builds a small program for each call."""

    def __init__(self, isa, threads=2):
        self.device = Device(isa, threads)

    def matmul(self, packed, format, rows, x):
        program = Program(self.device)
        (result,) = program.linear(feed(program, x), [Weights(packed, format, rows, x.shape[1])])
        return _run(program, result, len(x))

    def dequantize(self, packed, format, rows, columns):
        program = Program(self.device)
        return _run(program, program.embed(Weights(packed, format, rows, columns)), rows)

    def gated_mlp(self, gate, up, x, norm):
        program = Program(self.device)
        normed = program.rms_norm(feed(program, x), norm, 1e-5)
        return _run(program, program.gated(normed, f32_weights(gate), f32_weights(up), "silu"), len(x))

    def encoder_mlp(self, up, x, weight, bias):
        program = Program(self.device)
        normed = program.layer_norm(feed(program, x), weight, bias, 1e-5)
        return _run(program, program.linear(normed, [f32_weights(up)], "erf_gelu")[0], len(x))

    def attention(self, q, k, v, frequencies, bits, chunks, bidirectional=()):
        """Each range of tokens in `bidirectional` has bidirectional attention, and must lie within one chunk."""
        count, _, size = q.shape
        program = Program(self.device)
        inputs = [feed(program, array.reshape(count, -1)) for array in (q, k, v)]
        program.input_embeds(program.zeros(1))
        cache = program.kv_cache(k.shape[1], size, bits)
        result = program.attend(cache, *inputs, program.rope_table(frequencies, 1), size**-0.5)
        block_table = shuffled_block_table(count)
        # The bytes 0xFF read as NaN, so the use of an unwritten entry shows in the output.
        pool = np.full((len(block_table), program.block_bytes), 0xFF, np.uint8)
        outputs = []
        for start, end in itertools.pairwise(itertools.accumulate(chunks, initial=0)):
            input_embeds = [
                (r.start - start, np.zeros((len(r), 1), np.float32), True) for r in bidirectional if start <= r[0] < end
            ]
            sequence = (end - start, start, block_table, None, 0, 0)
            outputs.append(program.run(result, range(start, end), [sequence], [], pool, input_embeds).copy())
        return np.concatenate(outputs).reshape(q.shape)


def f32_weights(matrix):
    return Weights(pack_rows(matrix, "F32"), "F32", *matrix.shape)


def feed(program, x):
    """Returns a buffer in which token i has the row x[i]."""
    return program.embed(f32_weights(x))


def _run(program, result, count):
    no_blocks = np.zeros(0, np.int32)
    return program.run(result, range(count), [(count, 0, no_blocks, None, 0, 0)], [], np.zeros((1, 4), np.uint8)).copy()


class Emulated:
    """Runs `driver.cpp` in a new process for each call."""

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

    def gated_mlp(self, gate, up, x, norm):
        arrays = [pack_rows(gate, "F32"), pack_rows(up, "F32"), padded(x, 1), padded(norm, 0)]
        return self._call(["gated_mlp", *gate.shape], arrays, len(gate))

    def encoder_mlp(self, up, x, weight, bias):
        arrays = [pack_rows(up, "F32"), padded(x, 1), padded(weight, 0), padded(bias, 0)]
        return self._call(["encoder_mlp", *up.shape], arrays, len(up))

    def attention(self, q, k, v, frequencies, bits, chunks, bidirectional=()):
        count, heads, size = q.shape
        theta = angles(count, frequencies)
        rope = np.concatenate([np.cos(theta), np.sin(theta)], axis=1)
        arrays = [padded(array.reshape(count, -1), 1) for array in (q, k, v, rope)]
        arrays += [shuffled_block_table(count), np.array(chunks, np.int32), last_key_pos(count, bidirectional)]
        return self._call(["attention", heads, k.shape[1], size, bits], arrays, heads * size).reshape(q.shape)
