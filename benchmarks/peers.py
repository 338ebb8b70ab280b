"""llama.cpp and OpenVINO GenAI, each in a process of its own, driven directly and without HTTP."""

import ctypes
import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil

from stoker.workloads import Timing


class PeerError(Exception):
    """A peer cannot load the file or run the workload."""


class LlamaCpp:
    """Creates a context of just the needed size for each workload."""

    def __init__(self, file, threads, flash_attention=True, repack=True):
        import llama_cpp

        self._api, self._threads, self._flash_attention = llama_cpp, threads, flash_attention
        LlamaCpp._silence = llama_cpp.llama_log_callback(lambda *_: None)  # it must outlive this instance
        llama_cpp.llama_log_set(LlamaCpp._silence, None)
        llama_cpp.llama_backend_init()
        settings = llama_cpp.llama_model_default_params()
        settings.use_extra_bufts = repack
        self._model = llama_cpp.llama_model_load_from_file(os.fsencode(file), settings)
        if not self._model:
            raise SystemExit(f"llama.cpp cannot load {file}")
        self._recurrent = llama_cpp.llama_model_is_hybrid(self._model) or llama_cpp.llama_model_is_recurrent(
            self._model
        )
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._batch = llama_cpp.llama_batch_init(8192, 0, 1)
        self._current = self._size = self._last_prompts = self._snapshot = None

    def _context(self, sequences, tokens):
        if (sequences, tokens) != self._size:
            if self._current:
                self._api.llama_free(self._current)
            settings = self._api.llama_context_default_params()
            settings.n_ctx = settings.n_batch = sequences * (tokens + -tokens % 256)
            settings.n_seq_max = sequences
            settings.n_threads = settings.n_threads_batch = self._threads
            settings.flash_attn_type = int(self._flash_attention)
            self._current = self._api.llama_init_from_model(self._model, settings)
            self._size, self._last_prompts = (sequences, tokens), None
        return self._current

    def _decode(self, context, entries):
        """Entries are (sequence, position, token, wants logits)."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for i, (sequence, position, token, wanted) in enumerate(entries):
            batch.seq_id[i][0], batch.n_seq_id[i] = sequence, 1
            batch.pos[i], batch.token[i], batch.logits[i] = position, token, wanted
        if self._api.llama_decode(context, batch):
            raise SystemExit("llama_decode failed")
        rows = sum(entry[3] for entry in entries)
        return np.ctypeslib.as_array(self._api.llama_get_logits(context), (rows, self._vocab_size))

    def _reuse(self, context, prompts, count):
        """Returns how many tokens of each prompt the context holds, after it has dropped everything else."""
        repeated, self._last_prompts = self._last_prompts == prompts, prompts
        memory, kept = self._api.llama_get_memory(context), len(prompts[0]) - 1
        if repeated and all(self._api.llama_memory_seq_rm(memory, s, kept, -1) for s in range(len(prompts))):
            return kept
        self._api.llama_memory_clear(memory, True)
        if not (self._recurrent and len(prompts) == 1 and count > 1 and kept):
            return 0
        # Recurrent layers cannot truncate, so a prompt that is not timed is kept as a snapshot.
        if repeated:
            if not self._api.llama_state_seq_set_data(context, self._snapshot, len(self._snapshot), 0):
                raise SystemExit("llama.cpp cannot restore a snapshot")
        else:
            self._decode(context, [(0, p, prompts[0][p], p == kept - 1) for p in range(kept)])
            self._snapshot = (ctypes.c_uint8 * self._api.llama_state_seq_get_size(context, 0))()
            self._api.llama_state_seq_get_data(context, self._snapshot, len(self._snapshot), 0)
        return kept

    def generate(self, prompts, count):
        length = len(prompts[0])
        context = self._context(len(prompts), length + count)
        kept = self._reuse(context, prompts, count)

        started = time.perf_counter()
        entries = [(s, p, prompt[p], p == length - 1) for s, prompt in enumerate(prompts) for p in range(kept, length)]
        times = []
        for position in range(length, length + count):
            tokens = self._decode(context, entries).argmax(axis=1).tolist()
            times.append(time.perf_counter() - started)
            entries = [(sequence, position, token, True) for sequence, token in enumerate(tokens)]
        return Timing(times[0], times[-1])

    def logits(self, tokens, chunk):
        """Yields the logits of `chunk` tokens at a time."""
        context = self._context(1, len(tokens))
        self._api.llama_memory_clear(self._api.llama_get_memory(context), True)
        entries = [(0, position, token, True) for position, token in enumerate(tokens)]
        for start in range(0, len(tokens), chunk):
            yield self._decode(context, entries[start : start + chunk])


class OpenVino:
    def __init__(self, file, threads):
        os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
        sys.modules["openvino_telemetry"] = None  # Without this package, OpenVINO has no means to send reports.
        import openvino
        import openvino_genai

        self._tensor, self._api, self._requests = openvino.Tensor, openvino_genai, 0
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 2, 512, True
        settings = {"INFERENCE_NUM_THREADS": threads}
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(file, scheduler, "CPU", settings)

    def generate(self, prompts, count):
        settings = self._api.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        started, first, handles = time.perf_counter(), None, []
        for prompt in prompts:
            self._requests += 1
            handles.append(self._pipeline.add_request(self._requests, self._tensor(np.int64([prompt])), settings))
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            if first is None and handles[0].can_read():
                first = time.perf_counter() - started
        last = time.perf_counter() - started
        if any(len(handle.read_all()[0].generated_ids) != count for handle in handles):
            raise SystemExit("OpenVINO cut a reply short")
        return Timing(first, last)


PEERS = {
    "llama.cpp": LlamaCpp,
    "llama.cpp without flash attention": lambda file, threads: LlamaCpp(file, threads, flash_attention=False),
    "OpenVINO": OpenVino,
}


class PeerProcess:
    def __init__(self, name, file, threads, clock=None):
        command = [sys.executable, "-m", "benchmarks.peers", name, str(file), str(threads)]
        pipe, self.clock = subprocess.PIPE, clock
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=clock and clock.environment)
        self.processes = [psutil.Process(self._process.pid)]

    def measure(self, workload, vocab_size, repeat):
        return workload.measure(self.generate, vocab_size, repeat)

    def generate(self, prompts, count):
        with suppress(BrokenPipeError):
            print(json.dumps([prompts, count]), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise PeerError(f"it exited with status {self._process.wait()}")
        return Timing(*json.loads(reply))

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self._process.kill()
        with suppress(BrokenPipeError):
            self._process.__exit__(*details)


def _serve(name, file, threads):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the peers print their progress
    peer = PEERS[name](file, int(threads))
    for line in sys.stdin:
        print(json.dumps(peer.generate(*json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
