"""Measures Stoker's and llama.cpp's mean logprob error against fp32 transformers. Needs torch and transformers."""

import argparse
import inspect
import textwrap
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM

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


def logprobs(logits, tokens):
    return torch.as_tensor(logits).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].numpy()


def stoker_logprobs(model, prompts, **options):
    with stoker.load(model, **options) as loaded:
        choices = loaded.complete(prompts, echo=True, logprobs=True, max_tokens=0).result().choices
    return [[entry.logprob for entry in choice.logprobs[1:]] for choice in choices]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the safetensors model that the GGUF files were made from")
    parser.add_argument("files", nargs="*")
    parser.add_argument("--weights", nargs="*", default=[], help="also measure MODEL with these --weights values")
    parser.add_argument("--kv-bits", type=int, default=16)
    arguments = parser.parse_args()

    with stoker.load(arguments.model) as loaded:
        prompts = [loaded.tokenize(text)[:TOKENS_PER_TEXT] for text in TEXTS]
    with torch.inference_mode():
        reference = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
        expected = np.concatenate([logprobs(reference(torch.tensor([p])).logits[0], p) for p in prompts])
        del reference

    def error(measured):
        return np.abs(np.concatenate(measured) - expected).mean()

    print(f"| Mean error over {len(expected)} tokens | Stoker | llama.cpp | Ratio |")
    for file in arguments.files:
        ours = error(stoker_logprobs(file, prompts, kv_bits=arguments.kv_bits))
        peer = LlamaCpp(file, default_threads())
        theirs = error([logprobs(peer.logits(prompt), prompt) for prompt in prompts])
        print(f"| {file.rpartition('/')[2]} | {ours:.4f} | {theirs:.4f} | {ours / theirs:.2f} |", flush=True)
    for weights in arguments.weights:
        ours = error(stoker_logprobs(arguments.model, prompts, weights=weights, kv_bits=arguments.kv_bits))
        print(f"| --weights {weights} | {ours:.4f} | | |", flush=True)


if __name__ == "__main__":
    main()
