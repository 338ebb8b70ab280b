"""Rewrite the expected scores and hidden states with fp32 transformers. Needs torch and transformers.

Run from the project's root: python -m scripts.write_expected_probes
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.probe_oracle import EMBEDS, EXPECTED, SCORED, TOKENS, write_model

if __name__ == "__main__":
    expected = {}
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        model = AutoModelForCausalLM.from_pretrained(write_model(Path(folder)), dtype=torch.float32)
        for name, given in {"input_ids": torch.tensor(TOKENS), "inputs_embeds": torch.from_numpy(EMBEDS)}.items():
            output = model(**{name: given[None]}, output_hidden_states=True)
            expected[f"{name}.hidden"] = output.hidden_states[-1][0].half().numpy()
            expected[f"{name}.scores"] = output.logits[0].log_softmax(-1)[:, SCORED].numpy()
    np.savez_compressed(EXPECTED, **expected)
