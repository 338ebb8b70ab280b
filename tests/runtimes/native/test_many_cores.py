"""Threads, steps and weights follow the machine: its size, its NUMA nodes and its kinds of core."""

import errno
import logging
import mmap
import os
import sys
from collections import Counter

import numpy as np
import pytest

from stoker.graph.graph import Graph
from stoker.graph.operations import Expert, Matrix
from stoker.hardware import Cores, numa_nodes
from stoker.runtimes.native import cpu
from stoker.runtimes.native.numa import move_pages, strips_by_node
from stoker.runtimes.native.placement import cpu_step_tokens
from stoker.runtimes.native.thread_choice import ThreadChoice
from stoker.runtimes.native.thread_groups import ThreadGroup, by_kind, by_node
from tests.checkpoints import write_tiny
from tests.runtimes.forward import forward, load

TOKENS = list(range(40))
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux places threads and pages")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), hidden_size=256)


def test_nodes_get_threads_in_proportion_if_the_engine_has_most_of_the_machine():
    nodes = {0: Cores(4, (0, 1, 2, 3)), 2: Cores(2, (4, 5))}
    assert by_node(6, nodes) == [ThreadGroup(4, (0, 1, 2, 3), 0), ThreadGroup(2, (4, 5), 2)]
    assert [[group.threads for group in by_node(threads, nodes)] for threads in (3, 5, 12)] == [[], [3, 2], [8, 4]]
    assert by_node(4, {0: nodes[0]}) == []
    assert by_node(3, {0: Cores(1, (9,)), 1: nodes[0]}) == [ThreadGroup(3, (0, 1, 2, 3), 1)]


def test_performance_cores_come_first():
    kinds = Cores(2, (4, 5, 6, 7)), Cores(4, (0, 1, 2, 3))
    assert by_kind(5, kinds) == [ThreadGroup(2, (4, 5, 6, 7)), ThreadGroup(3, (0, 1, 2, 3))]
    assert by_kind(2, kinds) == by_kind(5, None) == []


def test_each_node_gets_the_strips_that_its_threads_multiply():
    strip = 32 * 128 * 4
    q, k, gate, up = (Matrix("F32", 32 * n, 128, at * strip) for at, n in ((0, 7), (7, 1), (8, 4), (12, 4)))
    graph = Graph()
    graph.linear(x := graph.zeros(128), [q, k])
    for _ in range(2):
        graph.gated_linear(x, gate, up, "silu")
    ranges = strips_by_node(graph, [ThreadGroup(6, node=0), ThreadGroup(2, node=3)])
    expected = [(0, 0, 6), (3, 6, 7), (3, 7, 8), (0, 8, 11), (3, 11, 12), (0, 12, 15), (3, 15, 16)]
    assert [(node, start / strip, end / strip) for node, start, end in ranges] == expected


@on_linux
def test_the_pages_of_a_mapped_file_move(tmp_path):
    (tmp_path / "file").write_bytes(bytes(64 * mmap.PAGESIZE))
    memory = np.memmap(tmp_path / "file", np.uint8, "r")
    node = min(numa_nodes(), default=0)
    try:
        nodes = move_pages(memory[1 : 50 * mmap.PAGESIZE + 1], node)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOSYS):
            raise
        pytest.skip("this kernel or container has no move_pages")
    assert nodes.tolist() == [node] * 50


@on_linux
@pytest.mark.parametrize("second_node", [1, 1000])
def test_nodes_change_no_bit_even_if_the_system_refuses_them(model, monkeypatch, caplog, second_node):
    expected, allowed = forward(load(model), TOKENS), os.sched_getaffinity(0)
    nodes = {0: Cores(2, (min(allowed),)), second_node: Cores(3, (max(allowed) if second_node == 1 else 100_000,))}
    monkeypatch.setattr(cpu, "numa_nodes", lambda: nodes)
    with caplog.at_level(logging.INFO):
        np.testing.assert_array_equal(forward(load(model, threads=5), TOKENS), expected)
    assert "NUMA" in caplog.text
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.parametrize("faster", [24, 8])
def test_small_steps_use_the_threads_that_prove_faster(faster):
    choice = ThreadChoice(24, 8)

    def run(tokens, steps, faster):
        used = Counter()
        for step in range(steps):
            used[threads := choice.threads(tokens)] += 1
            choice.observe(tokens, (1 if threads == faster else 1.1) + 50 * (step < 2 and threads == faster))
        return used

    slower = 32 - faster
    assert run(1, 2048, faster) == {faster: 2040, slower: 8}
    assert run(4, 100, slower) == {slower: 92, faster: 8}
    assert run(1, 100, slower) == {slower: 92, faster: 8}
    assert run(256, 100, 8) == {24: 100}


def test_efficiency_cores_change_no_bit_and_explicit_threads_are_all_used(model, monkeypatch):
    expected = forward(load(model), TOKENS[:3])
    monkeypatch.setattr(cpu, "numa_nodes", dict)
    monkeypatch.setattr(cpu, "default_threads", lambda: 5)
    monkeypatch.setattr(cpu, "core_kinds", lambda: (Cores(2), Cores(3)))
    runtime = load(model, threads=None)
    assert type(runtime._program) is cpu.HybridCpuProgram
    for _ in range(20):
        np.testing.assert_array_equal(forward(runtime, TOKENS[:3]), expected)
    assert type(load(model, threads=5)._program) is cpu.CpuProgram


def test_steps_grow_with_the_threads_and_change_no_bit(model):
    small, large = load(model, threads=2), load(model, threads=16)
    assert (small.capabilities.step_tokens, small.capabilities.logits_bytes) == (256, 24 << 20)
    assert (large.capabilities.step_tokens, large.capabilities.logits_bytes) == (512, 48 << 20)
    tokens, state = (TOKENS * 13)[:500], small.new_state()
    in_halves = [forward(small, tokens[start : start + 250], state, start) for start in (0, 250)]
    np.testing.assert_array_equal(forward(large, tokens), np.concatenate(in_halves))


def test_steps_grow_only_within_the_memory_for_activations():
    graph = Graph()
    x = graph.zeros(4096)
    assert [cpu_step_tokens(graph, threads) for threads in (1, 8, 24, 128)] == [256, 256, 768, 1024]
    square = Matrix("F32", 4096, 4096, 0)
    routing = graph.route(graph.zeros(8), 4, np.ones(8, np.float32))
    graph.experts(x, routing, [Expert(square, square, square)] * 8, "silu")
    assert cpu_step_tokens(graph, 128) == 608
    graph.zeros(1 << 20)
    assert cpu_step_tokens(graph, 128) == 256


def test_a_trace_has_the_tasks_of_more_threads_and_changes_no_bit(model):
    runtime, tokens, results = load(model), TOKENS * 2, []

    def count_tasks(threads):
        trace = runtime.sample._device.trace(threads, lambda: results.append(forward(runtime, tokens)))
        events, times = zip(*trace, strict=True)
        assert (events[0], events[-1], list(times)) == ("start", "end", sorted(times))
        return events.count("task")

    assert count_tasks(32) > count_tasks(1)
    assert all((result == forward(runtime, tokens)).all() for result in results)
