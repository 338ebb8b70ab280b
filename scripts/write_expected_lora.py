"""Rewrite the expected logprobs of seeded LoRA adapters with fp32 peft. Needs torch, transformers and peft.

Run from the project's root: python -m scripts.write_expected_lora
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from scripts.write_expected import SMALL_MODEL
from stoker.models.hub.locate import locate
from tests.adapters import EXPECTED, PEFT_VARIANTS, write_variant
from tests.oracle import SMALL_TEXT


@torch.inference_mode()
def logprobs(adapter: Path, tokens: list[int]) -> np.ndarray:
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32), adapter)
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()[np.arange(len(tokens) - 1), tokens[1:]]


if __name__ == "__main__":
    tokens = AutoTokenizer.from_pretrained(SMALL_MODEL).encode(SMALL_TEXT)
    with tempfile.TemporaryDirectory() as folder:
        adapters = {name: write_variant(Path(folder, name), locate(SMALL_MODEL).path, name) for name in PEFT_VARIANTS}
        np.savez_compressed(EXPECTED, **{name: logprobs(adapter, tokens) for name, adapter in adapters.items()})
