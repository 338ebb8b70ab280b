"""llama.cpp and OpenVINO GenAI, each in a process of its own, driven directly and without HTTP."""

import json
import os
import subprocess
import sys
import time

import numpy as np

from stoker.workloads import Timing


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
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._batch = llama_cpp.llama_batch_init(8192, 0, 1)
        self._contexts, self._last_prompts = {}, {}

    def _context(self, sequences, tokens):
        if (sequences, tokens) not in self._contexts:
            settings = self._api.llama_context_default_params()
            settings.n_ctx = settings.n_batch = sequences * (tokens + -tokens % 256)
            settings.n_seq_max = sequences
            settings.n_threads = settings.n_threads_batch = self._threads
            settings.flash_attn_type = int(self._flash_attention)
            self._contexts[sequences, tokens] = self._api.llama_init_from_model(self._model, settings)
        return self._contexts[sequences, tokens]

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

    def generate(self, prompts, count):
        length = len(prompts[0])
        context = self._context(len(prompts), length + count)
        kept = length - 1 if self._last_prompts.get(context) == prompts else 0
        self._last_prompts[context] = prompts
        memory = self._api.llama_get_memory(context)
        if not all(self._api.llama_memory_seq_rm(memory, sequence, kept, -1) for sequence in range(len(prompts))):
            self._api.llama_memory_clear(memory, True)  # recurrent layers cannot truncate
            kept = 0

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
    def __init__(self, name, file, threads):
        command = [sys.executable, "-m", "benchmarks.peers", name, str(file), str(threads)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def generate(self, prompts, count):
        print(json.dumps([prompts, count]), file=self._process.stdin, flush=True)
        return Timing(*json.loads(self._process.stdout.readline()))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()


def _serve(name, file, threads):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the peers print their progress
    peer = PEERS[name](file, int(threads))
    for line in sys.stdin:
        print(json.dumps(peer.generate(*json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
