"""Classifies and extracts from short texts under one long instruction, beside a loop over llama-cpp-python.

Both read the same GGUF file. Each run starts cold, Stoker's under a new cache salt, and loading is not timed.
"""

import argparse
import json
import random
import time
from statistics import median
from typing import Annotated, Literal

import llama_cpp
import msgspec
import numpy as np

import stoker
from stoker.hardware import default_threads

INSTRUCTION_TOKENS = 500
PROBLEMS = {
    "billing": ["I was charged twice for the {}", "The invoice for my {} shows the wrong amount"],
    "billing address": ["Please change the address on the invoice for my {}", "My {} is billed to my old flat"],
    "delivery": ["My {} has still not arrived", "The courier left the {} at the wrong door"],
    "refund": ["I want my money back for the {}", "I returned the {} and have had no refund"],
    "technical problem": ["The {} does not turn on any more", "My {} restarts every few minutes"],
    "other": ["Do you sell the {} in green", "Thank you for your advice on the {}"],
}
LABELS = list(PROBLEMS)
PRODUCTS = ["laptop", "kettle", "camera", "printer", "router", "monitor", "phone", "speaker"]
ENDINGS = ["Please help today.", "There is no hurry.", "This is my third message about it.", "Thanks in advance."]


class Ticket(msgspec.Struct, forbid_unknown_fields=True):
    product: Annotated[str, msgspec.Meta(max_length=16)]
    order: Annotated[int, msgspec.Meta(ge=1000, le=9999)]
    urgency: Literal["low", "high"]


def ticket(rng):
    """Returns a text, its label and its fields."""
    label, product, order = rng.choice(LABELS), rng.choice(PRODUCTS), rng.randrange(1000, 10000)
    ending = rng.choice(ENDINGS)
    text = f"Order {order}: {rng.choice(PROBLEMS[label]).format(product)}. {ending}"
    fields = Ticket(product, order, "high" if ending in ENDINGS[::2] else "low")
    return text, label, json.dumps(msgspec.to_builtins(fields))


def chats(model, task, count):
    """The instruction is filled with examples, and cut to its length."""
    rng = random.Random(0)
    instruction = f"Answer with the ticket's category: {', '.join(LABELS)}."
    if task == "extract":
        instruction = "Answer with the ticket's product, order number and urgency, as JSON."
    for _ in range(30):
        text, label, fields = ticket(rng)
        instruction += f"\n\nTicket: {text}\nAnswer: {fields if task == 'extract' else label}"
    system = {"role": "system", "content": model.detokenize(model.tokenize(instruction)[:INSTRUCTION_TOKENS])}
    return [[system, {"role": "user", "content": ticket(rng)[0]}] for _ in range(count)]


def stoker_classify(model, chats):
    return [max(found, key=found.get) for found in model.map(chats, labels=LABELS, cache_salt=str(time.time()))]


def stoker_extract(model, chats):
    replies = model.map(chats, json_schema=Ticket, temperature=0, max_tokens=64, cache_salt=str(time.time()))
    return [reply.parsed for reply in replies]


def peer_grammar(llama, chats):
    """The usual loop, which gives a label and no probabilities."""
    grammar = llama_cpp.LlamaGrammar.from_string("root ::= " + " | ".join(map(json.dumps, LABELS)), verbose=False)
    replies = (llama.create_chat_completion(chat, grammar=grammar, temperature=0) for chat in chats)
    return [reply["choices"][0]["message"]["content"] for reply in replies]


def peer_scores(llama, prompts):
    """Sums the same logprobs as `classify`. Like the peer's own `generate`, it keeps the prefix that is unchanged."""

    def logprobs_after(tokens):
        llama.eval(tokens)
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),))
        shifted = logits - logits.max()
        return shifted - np.log(np.exp(shifted).sum())

    labels = [llama.tokenize(label.encode(), add_bos=False) for label in LABELS]
    best = []
    for prompt in prompts:
        tokens = llama.tokenize(prompt.encode(), add_bos=False, special=True)
        llama.n_tokens = llama.longest_token_prefix(llama.input_ids[: llama.n_tokens].tolist(), tokens[:-1])
        first = logprobs_after(tokens[llama.n_tokens :])
        sums = []
        for ids in labels:
            llama.n_tokens = len(tokens)
            rows = [first, *(logprobs_after([token]) for token in ids)]
            sums.append(sum(row[token] for row, token in zip(rows, [*ids, llama.token_eos()], strict=True)))
        best.append(LABELS[np.argmax(sums)])
    return best


def peer_extract(llama, chats):
    wanted = {"type": "json_object", "schema": msgspec.json.schema_components([Ticket])[1]["Ticket"]}
    replies = (
        llama.create_chat_completion(chat, response_format=wanted, temperature=0, max_tokens=64) for chat in chats
    )
    return [msgspec.json.decode(reply["choices"][0]["message"]["content"], type=Ticket) for reply in replies]


def timed(run, *arguments):
    time.sleep(0.2)  # lets the other engine's threads stop spinning
    started = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a GGUF file")
    parser.add_argument("--texts", type=int, default=200)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    threads = arguments.threads
    peer = {"n_ctx": 1024, "n_threads": threads, "n_threads_batch": threads, "flash_attn": True, "verbose": False}
    llama = llama_cpp.Llama(arguments.file, **peer)
    with stoker.load(arguments.file, threads=threads) as model:
        classified, extracted = (chats(model, task, arguments.texts) for task in ("classify", "extract"))
        prompts = list(map(model.render, classified))
        jobs = {
            "Classify; the peer sums logprobs too": (stoker_classify, classified, peer_scores, prompts),
            "Classify; the peer decodes under a grammar": (stoker_classify, classified, peer_grammar, classified),
            "Extract": (stoker_extract, extracted, peer_extract, extracted),
        }
        print("| Job | Stoker, s | llama-cpp-python, s | Speed-up |")
        for name, (ours, our_inputs, theirs, their_inputs) in jobs.items():
            rounds = []
            for _ in range(arguments.repeats):
                llama.reset()
                our_seconds, their_seconds = timed(ours, model, our_inputs), timed(theirs, llama, their_inputs)
                rounds.append((our_seconds, their_seconds, their_seconds / our_seconds))
            our_seconds, their_seconds, ratio = map(median, zip(*rounds, strict=True))
            print(f"| {name} | {our_seconds:.1f} | {their_seconds:.1f} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
