"""A peer that is any `llama-bench` program: llama.cpp's own, or that of a fork such as ik_llama.cpp."""

import re
import subprocess
import time

import psutil

from benchmarks.peers import PeerError

LONG_PROMPT = 2048  # A prompt of this many tokens takes too long to compute in every round.
_DEEP_TOKENS = 128


class LlamaBench:
    """Starts the program for each run. `command` is its path and any flags, which replace the defaults here."""

    def __init__(self, command, file, threads, clock):
        self.clock, self.processes, self._process = clock, [], None
        usage = subprocess.run([command[0], "--help"], capture_output=True, text=True)
        self._flags = set(re.findall(r"(?<!\S)--?[\w-]+", usage.stdout + usage.stderr))
        self._command = [*command, "-m", file, "-o", "json"]
        defaults = [("-t", "--threads", threads), ("-ngl", "--n-gpu-layers", 0), ("-fa", "--flash-attn", 1)]
        for short, long, value in defaults:
            if short in self._flags and not {short, long} & set(command):
                self._command += [short, value]

    def _test(self, workload):
        """Returns the flags for a workload, and the number of tokens that they time."""
        prompt, count = workload.prompt_tokens, workload.output_tokens - 1
        if workload.requests > 1:
            raise PeerError("llama-bench runs only one sequence")
        if workload.timed == "prompt":
            # The other engines reuse their buffers, so a short prompt runs twice and only the second run counts.
            no_warm_up = ["--no-warmup"] if "--no-warmup" in self._flags else []
            return ["-p", prompt, "-n", 0, "-r", 1 if prompt >= LONG_PROMPT else 2, *no_warm_up], prompt
        if prompt >= LONG_PROMPT:  # Each run computes it again, so it times more tokens, at the same mean depth.
            prompt, count = prompt - (_DEEP_TOKENS - count) // 2, _DEEP_TOKENS
        if "-gp" in self._flags:
            return ["-p", 0, "-n", 0, "-gp", f"{prompt},{count}", "-r", 1], count
        if "-d" in self._flags:
            return ["-p", 0, "-n", count, "-d", prompt, "-r", 1], count
        raise PeerError("this llama-bench has neither -gp nor -d")

    def measure(self, workload, _vocab_size, _repeat):
        flags, tokens = self._test(workload)
        command, last_line = list(map(str, self._command + flags)), ""
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with subprocess.Popen(command, **output) as self._process:
            self.processes = [psutil.Process(self._process.pid)]
            for line in self._process.stdout:
                if sample := re.search(r'"samples_ns": \[.*?(\d+) *\]', line):
                    # The program prints a result as soon as it has it, and its durations include the stops.
                    end = time.perf_counter()
                    self._process.kill()
                    return tokens / (self.clock.at(end) - self.clock.at(end - int(sample[1]) / 1e9))
                last_line = line.strip() or last_line
        raise PeerError(f"it exited with status {self._process.returncode}: {last_line}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process:
            self._process.kill()
