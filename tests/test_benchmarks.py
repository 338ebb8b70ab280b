"""The benchmarks use Stoker's internals, so a change there can break them unnoticed."""

import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

from benchmarks import speed
from benchmarks.limits import Limits, Probe, attended_keys, ceiling
from benchmarks.llama_bench import LlamaBench
from benchmarks.peers import PeerError
from benchmarks.random_gguf import SHAPES, write_random
from benchmarks.turns import Clock, take_turns
from stoker.models.reader import open_checkpoint
from stoker.workloads import WORKLOADS, Workload

needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="the probe needs a C++ compiler")
SMALL = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "head_dim": 64}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4200}


def small_file(folder, shape, **changes):
    return write_random(SHAPES[shape] | SMALL | changes, folder / "small.gguf")


@pytest.mark.slow
@needs_compiler
def test_the_roofline_probe_builds_from_the_kernels_headers():
    assert min(Probe(1).measure()) > 0


def test_a_query_sees_its_own_key_and_the_earlier_ones_in_its_window():
    assert attended_keys(0, 4, 0) == 1 + 2 + 3 + 4
    assert attended_keys(0, 4, 2) == 1 + 2 + 2 + 2
    assert attended_keys(9, 10, 0) == 10


@pytest.mark.parametrize(
    ("shape", "changes", "full_layers"),
    [
        ("Qwen3-0.6B", {"num_hidden_layers": 3}, 3),
        ("Gemma-3-1B", {"num_hidden_layers": 12, "sliding_window": 32}, 2),
        ("Qwen3.5-0.8B", {"head_dim": 256}, 6),
    ],
)
def test_only_full_attention_makes_the_limit_quadratic(tmp_path, shape, changes, full_layers):
    checkpoint = open_checkpoint(small_file(tmp_path, shape, **changes))

    def operations(tokens):
        return tokens / ceiling(Workload("", 1, tokens, 1, "prompt"), checkpoint, Limits(1, float("inf")))

    per_key = 4 * SMALL["num_attention_heads"] * (SMALL | changes)["head_dim"]
    # The last layer has full attention, but only one query.
    assert operations(102) - 2 * operations(101) + operations(100) == pytest.approx((full_layers - 1) * per_key)


class Busy:
    """An engine whose runs each take some CPU time, and return `time.perf_counter` as it was at their end."""

    _PROGRAM = """
import sys, time
for line in sys.stdin:
    end = time.process_time() + float(line)
    while time.process_time() < end: pass
    print(time.perf_counter(), flush=True)
"""

    def __init__(self, stack, seconds):
        self.clock, self._seconds, pipe = Clock(), seconds, subprocess.PIPE
        command = [sys.executable, "-c", self._PROGRAM]
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=self.clock.environment)
        stack.enter_context(self._process)
        stack.callback(self._process.kill)
        self.processes = [psutil.Process(self._process.pid)]

    def run(self):
        print(self._seconds, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline() or 0)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_an_engine_and_the_harness_leave_the_same_stops_out_of_their_time(stack):
    engine = Busy(stack, 0)
    engine.clock.stop(engine.processes)
    frozen = engine.clock.now()
    time.sleep(0.2)
    assert engine.clock.now() == pytest.approx(frozen, abs=1e-6, rel=0)
    engine.clock.resume()
    assert engine.clock.now() <= engine.run() <= engine.clock.now() <= time.perf_counter() - 0.2


def test_the_first_engine_repeats_until_another_has_finished(stack):
    engines, started = [Busy(stack, 0), Busy(stack, 0)], []

    def run(engine):
        started.append(engine)
        while engine is engines[1] and started.count(engines[0]) < 3:
            engine.run()
        return engine.run()

    quick, slow = take_turns(engines, run, 0.05)
    assert len(quick) >= 3
    assert len(slow) == 1


def test_an_interruption_leaves_no_process_stopped(stack):
    engines = [Busy(stack, 1000), Busy(stack, 1000)]

    def run(engine):
        if engine is engines[0]:
            return engine.run()
        while engines[0].processes[0].status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        return signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        take_turns(engines, run, 0.3)
    assert psutil.STATUS_STOPPED not in [engine.processes[0].status() for engine in engines]


def llama_bench(folder, usage, output='    "samples_ns": [ 7, 2000000000 ],'):
    """Writes a stand-in for the program, which records its arguments."""
    program = folder / "llama-bench"
    lines = ["#!/bin/sh", f"[ $1 = --help ] && echo '-t, -fa, {usage}' && exit", 'echo "$@" > "$0.arguments"']
    program.write_text("\n".join([*lines, f"echo '{output}'"]))
    program.chmod(0o755)
    return program


@pytest.mark.parametrize(
    ("usage", "workload", "flags", "tokens"),
    [
        ("-gp -ngl", "long", "-ngl 0 -p 8000 -n 0 -r 1", 8000),
        ("-gp -ngl", "decode", "-ngl 0 -p 0 -n 0 -gp 4,63 -r 1", 63),
        ("-d --no-warmup", "prefill", "-p 512 -n 0 -r 2 --no-warmup", 512),
        ("-d --no-warmup", "deep", "-p 0 -n 128 -d 4048 -r 1", 128),
    ],
)
def test_llama_bench_gets_the_flags_that_it_knows(tmp_path, usage, workload, flags, tokens):
    peer = LlamaBench([llama_bench(tmp_path, usage), "-fa", "0"], "a.gguf", 2, Clock())
    assert peer.measure(WORKLOADS[workload], 0, 0) == pytest.approx(tokens / 2)
    assert (tmp_path / "llama-bench.arguments").read_text() == f"-fa 0 -m a.gguf -o json -t 2 {flags}\n"


def test_llama_bench_says_why_it_has_no_figure(tmp_path):
    peer = LlamaBench([llama_bench(tmp_path, "-gp", "failed to load model")], "a.gguf", 2, Clock())
    with pytest.raises(PeerError, match="failed to load model"):
        peer.measure(WORKLOADS["prefill"], 0, 0)


@pytest.mark.slow
@needs_compiler
def test_the_comparison_writes_what_the_chart_draws(tmp_path, monkeypatch):
    file, results = small_file(tmp_path, "Qwen3-0.6B", num_hidden_layers=1), tmp_path / "results.json"
    flags = ["--peers", "--llama-bench", f"fork={llama_bench(tmp_path, '-gp')} -ctk q8_0", "--repeats", "2"]
    monkeypatch.setattr(sys, "argv", ["speed", str(file), *flags, "--threads", "1", "--json", str(results)])
    monkeypatch.setattr(speed, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(speed, "_FATAL_SIGNALS", ())
    monkeypatch.setattr(Probe, "measure", lambda _: Limits(1e12, 1e10))
    speed.main()

    cells = json.loads(results.read_text())["small"]
    assert list(cells) == ["prefill", "decode", "batch16", "deep"]  # The context is too short for `long`.
    assert cells["prefill"]["ratio"] == pytest.approx(cells["prefill"]["rates"]["Stoker"] / 256)
    assert cells["batch16"]["rates"]["fork"] is cells["batch16"]["ratio"] is None
    assert [len(rates) for rates in cells["deep"]["rounds"].values()] == [2, 1]

    pytest.importorskip("matplotlib")
    from benchmarks.chart import draw

    panels = {axes.get_title(): axes for axes in draw({"small": cells}).axes}
    assert list(panels) == list(cells)
    assert panels["batch16"].texts[1].get_text() == "n/a"
