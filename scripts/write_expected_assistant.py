"""Rewrite the expected logits of Gemma 4's assistant with fp32 transformers. Needs torch and transformers.

Run from the project's root: python -m scripts.write_expected_assistant
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.runtimes.native.families.assistant import DEPTH, EXPECTED, KNOWN, MODELS, write_assistant
from tests.runtimes.native.families.oracle import COLUMNS, TOKENS
from tests.runtimes.native.families.tiny import write_family


@torch.inference_mode()
def draft_logits(model: torch.nn.Module, head: torch.nn.Module, known: int) -> Iterator[torch.Tensor]:
    """Drafts as transformers' assisted generation does after a step that decodes one token."""
    tokens = torch.tensor([TOKENS])
    cache = model(tokens[:, : known - 1], use_cache=True).cache
    step = model(tokens[:, known - 1 : known], cache=cache, output_hidden_states=True, return_shared_kv_states=True)
    hidden = step.hidden_states[-1]
    for position in range(known, known + DEPTH):
        joined = torch.cat([model.get_input_embeddings()(tokens[:, position : position + 1]), hidden], -1)
        drafted = head(
            inputs_embeds=joined, position_ids=torch.tensor([[known]]), shared_kv_states=step.shared_kv_states
        )
        hidden = drafted.last_hidden_state
        yield drafted.logits[0, 0, :COLUMNS]


def expected_for(name: str, folder: Path) -> np.ndarray:
    folders = write_family(name, folder / "model"), write_assistant(name, folder / "head", centroids=name == "gemma4")
    model, head = (AutoModelForCausalLM.from_pretrained(one, dtype=torch.float32) for one in folders)
    return np.array([torch.stack(list(draft_logits(model, head, known))).numpy() for known in KNOWN])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        np.savez_compressed(EXPECTED, **{name: expected_for(name, Path(folder, name)) for name in MODELS})
