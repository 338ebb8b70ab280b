"""Measures Stoker's and llama.cpp's mean logprob error against fp32 transformers. Needs torch and transformers."""

import argparse
import hashlib
import inspect
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import stoker
from benchmarks.peers import LlamaCpp
from stoker.hardware import default_threads

# Prose and code that every Python installation has.
TEXTS = [
    topics["execmodel"],
    topics["types"],
    inspect.getsource(textwrap.TextWrapper),
    inspect.getsource(argparse.Action),
]
TOKENS_PER_TEXT = 512
LONG_TOKENS = 8000
CHUNK = 512  # The logits of a long text would take gigabytes at once.


def logprobs(chunks, tokens):
    """Returns the logprob of each token but the first, from chunks of logits."""
    found = []
    for start, logits in zip(range(1, len(tokens) + 1, CHUNK), chunks, strict=True):
        following = tokens[start : start + CHUNK]
        found.append(torch.as_tensor(logits).log_softmax(-1)[range(len(following)), following].numpy())
    return np.concatenate(found)


@torch.inference_mode()
def reference_logprobs(model, prompts):
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    hidden = (loaded.model(torch.tensor([prompt]), use_cache=False).last_hidden_state[0] for prompt in prompts)
    return [logprobs(map(loaded.lm_head, rows.split(CHUNK)), p) for rows, p in zip(hidden, prompts, strict=True)]


def llamacpp_logprobs(file, prompts):
    peer = LlamaCpp(file, default_threads(), repack=False)  # Its AMX kernels crash when GCC 12 has built them.
    return [logprobs(peer.logits(prompt, CHUNK), prompt) for prompt in prompts]


def stoker_logprobs(model, prompts, **options):
    with stoker.load(model, context=LONG_TOKENS + 1, disk_cache=0, **options) as loaded:
        choices = loaded.complete(prompts, echo=True, logprobs=True, max_tokens=0).result().choices
    return [[entry.logprob for entry in choice.logprobs[1:]] for choice in choices]


def saved(folder, compute, model, prompts):
    """Returns compute(model, prompts), from `folder` if an earlier run has left it there."""
    if not folder:
        return compute(model, prompts)
    file = folder / f"{hashlib.sha256(repr((model, prompts)).encode()).hexdigest()[:16]}.npy"
    if not file.exists():
        np.save(file, compute(model, prompts))
    return np.load(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the safetensors model that the GGUF files were made from")
    parser.add_argument("files", nargs="*")
    parser.add_argument("--weights", nargs="*", default=[], help="also measure MODEL with these --weights values")
    parser.add_argument("--kv-bits", type=int)
    parser.add_argument("--long", action="store_true", help=f"measure each half of one text of {LONG_TOKENS} tokens")
    parser.add_argument("--save", type=Path, help="a folder that keeps the slow peers' results for the next run")
    arguments = parser.parse_args()

    encode = AutoTokenizer.from_pretrained(arguments.model).encode
    if arguments.long:
        prompts = [encode("\n".join(TEXTS))[:LONG_TOKENS]]
        parts = [slice(0, LONG_TOKENS // 2), slice(LONG_TOKENS // 2, LONG_TOKENS)]
    else:
        prompts = [encode(text)[:TOKENS_PER_TEXT] for text in TEXTS]
        parts = [slice(0, TOKENS_PER_TEXT)]
    expected = np.array(saved(arguments.save, reference_logprobs, arguments.model, prompts))

    def report(name, ours, theirs=None):
        for part in parts:
            errors = [np.abs(found - expected)[:, part].mean() for found in (ours, theirs) if found is not None]
            peer = " | " if theirs is None else f"{errors[1]:.4f} | {errors[0] / errors[1]:.2f}"
            print(f"| {name} | {part.start} to {part.stop} | {errors[0]:.4f} | {peer} |", flush=True)

    print("| Weights | Tokens | Stoker | llama.cpp | Ratio |")
    for file in arguments.files:
        theirs = saved(arguments.save, llamacpp_logprobs, file, prompts)
        report(Path(file).name, stoker_logprobs(file, prompts, kv_bits=arguments.kv_bits), theirs)
    for weights in arguments.weights:
        ours = stoker_logprobs(arguments.model, prompts, weights=weights, kv_bits=arguments.kv_bits)
        report(f"--weights {weights}", ours)


if __name__ == "__main__":
    main()
