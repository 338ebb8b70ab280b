"""Builds small graphs, and checks that the kernels of every target in `tests/devices.py` give the reference's bits."""

import itertools

import numpy as np

from stoker._kernels import BLOCK_TOKENS, MAX_DRAFT_TOKENS, MAX_WINDOWED_SPAN
from stoker.graph.graph import Graph
from stoker.graph.operations import Matrix
from stoker.models.tensors import QUANT_BLOCKS
from stoker.runtimes.native.backend import Step, StepSequence
from stoker.runtimes.native.weights.layouts import interleave
from tests.devices import TARGETS, backend_for
from tests.kernels.reference.graph import evaluate


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_same_bits(found, expected, message=""):
    assert found.dtype == expected.dtype == np.float32
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(found, expected, message)
    np.testing.assert_array_equal(np.signbit(found), np.signbit(expected), message)


class SmallGraph(Graph):
    """A graph that holds its own packed weights."""

    def __init__(self):
        super().__init__()
        self.weights = np.zeros(0, np.uint8)

    def add_packed(self, packed, format, rows, columns, bias=None):
        matrix = Matrix(format, rows, columns, len(self.weights), bias)
        self.weights = np.concatenate([self.weights, packed, np.zeros(-len(packed) % 64, np.uint8)])
        return matrix

    def matrix(self, stored, format="F32", bias=None):
        """`stored` has the rows as a GGUF file does."""
        stored = np.ascontiguousarray(stored).view(np.uint8)
        values, size = QUANT_BLOCKS[format]
        packed = interleave(np.pad(stored, [(0, -len(stored) % 32), (0, 0)]), format)
        return self.add_packed(packed, format, len(stored), stored.shape[1] // size * values, bias)

    def feed(self, x):
        """Returns a buffer in which token i has the row x[i]."""
        return self.embed(self.matrix(x.reshape(len(x), -1)))

    def compile(self, *outputs, target=TARGETS[0], threads=2, blocks=1):
        """Returns the program and its KV storage."""
        for output in outputs:
            self.mark_output(output)
        backend = backend_for(target, threads)
        kv = backend.allocate_kv(blocks, self.block_bytes or 4, self.slot_bytes or 4)
        # These bytes read as NaN, so the use of an unwritten entry shows in the output.
        kv.write_blocks(range(blocks), memoryview(b"\xff" * (blocks * kv.block_bytes)))
        return backend.compile(self, self.weights), kv

    def run(self, output, chunks, *, input_embeds=(), positions=None, **options):
        """Runs the tokens 0, 1, 2 and so on. A chunk is (known tokens, accepted draft tokens, rejected ones)."""
        blocks = sum(map(sum, chunks)) // BLOCK_TOKENS + 1
        program, kv = self.compile(output, blocks=blocks, **options)
        table, slot = np.random.default_rng(0).permutation(blocks).astype(np.int32), kv.new_slot()
        outputs = []
        start = committed_len = 0
        for known, accepted, rejected in chunks:
            end = start + known + accepted
            tokens = [*range(start, end), *[0] * rejected]
            sequence = StepSequence(len(tokens), start, table, slot, committed_len, start + known)
            embeds = [(first - start, *rest) for first, *rest in input_embeds if start <= first < end]
            program.run(Step(tokens, [sequence], [], embeds, None if positions is None else positions[tokens]), kv)
            outputs.append(program.read(output)[: end - start].copy())
            start, committed_len = end, start + known
        return np.concatenate(outputs)

    def check(self, output, count, *chunkings, **inputs):
        """Returns the reference's output, after comparing it with the kernels' in each of the ways to chunk it."""
        expected = evaluate(self, self.weights, range(count), **inputs)[output]
        chunkings = chunkings or (_largest_chunks(count), _random_chunks(count, 1), _random_chunks(count, 2))
        for target, (threads, chunks) in itertools.product(TARGETS, enumerate(chunkings, 1)):
            assert_same_bits(self.run(output, chunks, target=target, threads=threads, **inputs), expected, target)
        return expected


def in_chunks(*sizes):
    return [(size, 0, 0) for size in sizes]


def _largest_chunks(count):
    return in_chunks(*(min(MAX_WINDOWED_SPAN, count - start) for start in range(0, count, MAX_WINDOWED_SPAN)))


def _random_chunks(count, seed):
    random = np.random.default_rng(seed)
    chunks = []
    while count:
        known = min(count, int(random.choice([1, 1, 3, 40, MAX_WINDOWED_SPAN - MAX_DRAFT_TOKENS])))
        accepted, rejected = random.integers(0, MAX_DRAFT_TOKENS // 2 + 1, 2).tolist()
        chunks.append((known, min(accepted, count - known), rejected))
        count -= sum(chunks[-1][:2])
    return chunks
