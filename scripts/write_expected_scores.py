"""Rewrite the expected scores of continuations and labels with fp32 transformers. Needs torch and transformers.

Run from the project's root: python -m scripts.write_expected_scores
"""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.score_oracle import CONTINUED, EXPECTED, LABELS, QUESTION

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def score(model: torch.nn.Module, ids: list[int], start: int) -> dict[str, object]:
    with torch.inference_mode():
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    total = sum(logprobs[position - 1, ids[position]].item() for position in range(start, len(ids)))
    return {"logprob": round(total, 4), "token_ids": ids[start:]}


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    expected = {}
    for name, (context, continuations, kept) in CONTINUED.items():
        lead = "" if context else tokenizer.bos_token
        start = len(tokenizer.encode(lead + kept))
        expected[name] = [score(model, tokenizer.encode(lead + context + text), start) for text in continuations]
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    start = len(tokenizer.encode(prompt))
    for name, end in {"replies": "", "labels": tokenizer.eos_token}.items():
        expected[name] = [score(model, tokenizer.encode(prompt + label + end), start) for label in LABELS]
    lines = (f"{json.dumps(name)}: {json.dumps(scores)}" for name, scores in expected.items())
    EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
