"""Compares the embedding speed of Stoker, sentence-transformers and ONNX Runtime.

Needs: pip install sentence-transformers onnxruntime
"""

import argparse
import random
import time
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

import stoker
from stoker.hardware import default_threads

MODEL, ONNX_EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BATCHES = (8, 32)  # each peer's faster batch size counts


def mixed_texts(count):
    """Returns excerpts of 2 to 150 words from Python's manual, about as many queries as passages."""
    rng, words = random.Random(0), [word for word in " ".join(topics.values()).split() if word.isalpha()]
    lengths = [round(2 * 75 ** rng.random()) for _ in range(count)]
    starts = [rng.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


class OnnxEmbedder:
    """Runs the fp32 export in batches of similar lengths."""

    def __init__(self, tokenizer, threads):
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(hf_hub_download(ONNX_EXPORT, "onnx/model.onnx"), options)
        self._tokenizer = tokenizer

    def embed(self, texts, batch):
        ids = self._tokenizer(texts)["input_ids"]
        order, vectors = sorted(range(len(ids)), key=lambda index: len(ids[index])), [None] * len(ids)
        for start in range(0, len(order), batch):
            indices = order[start : start + batch]
            tokens = np.array([ids[index] + [0] * (len(ids[indices[-1]]) - len(ids[index])) for index in indices])
            feed = {"input_ids": tokens, "attention_mask": np.sign(tokens), "token_type_ids": np.zeros_like(tokens)}
            for index, rows in zip(indices, self._session.run(None, feed)[0], strict=True):
                vectors[index] = rows[: len(ids[index])].mean(axis=0)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=384)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    texts, peer = mixed_texts(arguments.texts), SentenceTransformer(MODEL, device="cpu")
    onnx = OnnxEmbedder(peer.tokenizer, arguments.threads)
    with stoker.load(MODEL, threads=arguments.threads) as model:
        engines = {("Stoker", None): lambda texts, _: model.embed(texts).vectors}
        for batch in BATCHES:
            engines["sentence-transformers", batch] = lambda texts, batch: peer.encode(texts, batch_size=batch)
            engines["ONNX Runtime", batch] = onnx.embed
        seconds, vectors = {key: [] for key in engines}, {}
        for (_, batch), embed in engines.items():
            embed(texts[:32], batch)
        for _ in range(arguments.repeats):
            for (name, batch), embed in engines.items():
                time.sleep(0.2)  # lets the last engine's threads stop spinning
                start = time.perf_counter()
                vectors[name] = embed(texts, batch)
                seconds[name, batch].append(time.perf_counter() - start)

    lengths = [len(ids) for ids in peer.tokenizer(texts)["input_ids"]]
    print(f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all")
    print("| Engine | Batch | Texts/s | Stoker's ratio to it | Min cosine to sentence-transformers |")
    for name, found in vectors.items():
        best, batch = min((median(times), batch) for (engine, batch), times in seconds.items() if engine == name)
        ratio, cosine = best / median(seconds["Stoker", None]), (found * vectors["sentence-transformers"]).sum(1).min()
        print(f"| {name} | {batch or ''} | {len(texts) / best:.0f} | {ratio:.2f} | {cosine:.4f} |")


if __name__ == "__main__":
    main()
