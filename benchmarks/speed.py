"""Compares Stoker over HTTP with its peers on the same GGUF files. The engines take short turns."""

import argparse
import itertools
import json
import shlex
import shutil
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import harmonic_mean, median

from benchmarks.limits import Limits, Probe, ceiling
from benchmarks.llama_bench import LONG_PROMPT, LlamaBench
from benchmarks.peers import PEERS, PeerError, PeerProcess
from benchmarks.served import Served
from benchmarks.turns import Clock, take_turns
from stoker.hardware import default_threads
from stoker.models.reader import open_checkpoint
from stoker.workloads import WORKLOADS, Workload

_WARM_UP = Workload("the warm-up", 1, 40, 4, "output")
_FATAL_SIGNALS = signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT  # Unhandled, these would leave engines stopped.
_SETTLE_SECONDS = 6  # Stoker indexes its vocabulary when it has first been idle for 3 s, which must not slow a run.


def start_engines(stack, file, vocab_size, arguments):
    """Returns the engines by name, with Stoker first."""
    threads = arguments.threads
    stoker = stack.enter_context(Served(file, "--threads", threads, "--speculate", "off", clock=Clock()))
    stoker.measure(_WARM_UP, vocab_size, 0)
    settled = time.monotonic() + _SETTLE_SECONDS
    engines = {"Stoker": stoker}
    for name in arguments.peers:
        engines[name] = stack.enter_context(PeerProcess(name, file, threads, Clock()))
        try_measure(name, engines[name], _WARM_UP, vocab_size, 0)
    for name, command in arguments.llama_bench:
        engines[name] = stack.enter_context(LlamaBench(command, file, threads, Clock()))
    time.sleep(max(0, settled - time.monotonic()))
    return engines


def try_measure(name, engine, workload, vocab_size, repeat):
    try:
        return engine.measure(workload, vocab_size, repeat)
    except PeerError as error:
        print(f"{name} has no figure for {workload.name}: {error}", file=sys.stderr)
        return None


def measure_rounds(engines, workload, vocab_size, arguments):
    """Returns each engine's tokens per second in each of its rounds. A peer that fails gets no further rounds."""
    names = {engine: name for name, engine in engines.items()}
    repeats = {engine: itertools.count() for engine in names}

    def run(engine):
        return try_measure(names[engine], engine, workload, vocab_size, next(repeats[engine]))

    rounds = dict.fromkeys(names, arguments.repeats)
    if workload.prompt_tokens >= LONG_PROMPT:
        for engine in names:
            if workload.timed == "prompt" or isinstance(engine, LlamaBench):
                rounds[engine] = min(arguments.long_repeats, arguments.repeats)
            elif not run(engine):  # This computes the prompt, which the engine then keeps.
                rounds[engine] = 0
    rates = {name: [] for name in engines}
    for index in range(max(rounds.values())):
        active = [engine for engine in names if index < rounds[engine]]
        # A peer may have to compute the prompt first, so its output is timed only at the end of its run.
        results = take_turns(active, run, arguments.turn, until_all=workload.timed == "output")
        for engine, runs in zip(active, results, strict=True):
            if all(runs):
                rates[names[engine]].append(harmonic_mean(runs))  # This is all its tokens over all its time.
            else:
                rounds[engine] = 0
    return rates


def summarize(rounds, limits, allowed):
    rates = {name: median(values) if values else None for name, values in rounds.items()}
    best = max((name for name, rate in rates.items() if rate and name != "Stoker"), key=rates.get, default=None)
    return {
        "rates": rates,
        "best_peer": best,
        "ratio": best and rates["Stoker"] / rates[best],
        "limits": limits._asdict(),
        "ceiling": allowed,
        "share": rates["Stoker"] / allowed,
        "rounds": rounds,
    }


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_result(name, result):
    rates = [f"{rate:.1f}" if rate else "-" for rate in result["rates"].values()]
    ratio = f"{result['ratio']:.2f}" if result["ratio"] else "-"
    limits = [f"{limit / 1e9:.1f}" for limit in result["limits"].values()]
    print_row(name, *rates, ratio, f"{result['share']:.0%}", *limits)


def compare(stack, file, probe, arguments):
    """Yields each workload's name and result. The engines run until `stack` closes."""
    checkpoint = open_checkpoint(file)
    engines = start_engines(stack, file, checkpoint.vocab_size, arguments)
    context = engines["Stoker"].get("/v1/models")["data"][0]["max_model_len"]
    print(f"\n{file.name}")
    print_row("Tokens/s", *engines, "To the best peer", "Of the limit", "int8 peak, GOP/s", "Bandwidth, GB/s")
    after = probe.measure()
    for workload in map(WORKLOADS.get, arguments.workloads):
        if (needed := workload.prompt_tokens + workload.output_tokens) > context:
            print(f"{workload.name} is skipped: it needs a context of {needed} tokens", file=sys.stderr)
            continue
        rounds = measure_rounds(engines, workload, checkpoint.vocab_size, arguments)
        before, after = after, probe.measure()
        limits = Limits(*map(max, before, after))  # A probe that a neighbour slowed would inflate the share.
        yield workload.name, summarize(rounds, limits, ceiling(workload, checkpoint, limits))


def named_command(text):
    name, _, command = text.partition("=")
    if not name or not (words := shlex.split(command)) or not shutil.which(words[0]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name, '=' and the path of a program")
    return name, words


def positive(kind):
    def number(text):
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError("it must be above 0")
        return value

    return number


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--llama-bench",
        action="append",
        type=named_command,
        default=[],
        metavar="'NAME=PATH [FLAG...]'",
        help="add a llama-bench program as a peer; may be repeated",
    )
    parser.add_argument("--threads", type=positive(int), default=default_threads())
    parser.add_argument("--repeats", type=positive(int), default=3, help="rounds of each workload")
    parser.add_argument(
        "--long-repeats", type=positive(int), default=1, help="maximum rounds that compute a long prompt"
    )
    parser.add_argument("--turn", type=positive(float), default=2, help="seconds for which an engine runs at a time")
    parser.add_argument("--json", type=Path, help="also write the results here, for `benchmarks.chart`")
    arguments = parser.parse_args()
    names = ["Stoker", *arguments.peers, *(name for name, _ in arguments.llama_bench)]
    if len(set(names)) < len(names):
        parser.error("each engine needs a name of its own")
    return arguments


def main():
    arguments, results = parse_arguments(), {}
    for number in _FATAL_SIGNALS:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    probe = Probe(arguments.threads)
    for file in arguments.files:
        with ExitStack() as stack:
            for name, result in compare(stack, file, probe, arguments):
                print_result(name, result)
                results.setdefault(file.stem, {})[name] = result
                if arguments.json:
                    arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
