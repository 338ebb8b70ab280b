"""Rewrite the tests' expected values with fp32 transformers. Needs torch and transformers.

Run from the project's root: python -m scripts.write_expected [VARIANT ...]
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from tests.checkpoints import write_tiny
from tests.oracle import EXPECTED, SMALL_TEXT, TINY_POSITIONS, TINY_TOKENS, TINY_VARIANTS
from tests.runtimes.native.families import encoder_oracle, tiny
from tests.runtimes.native.families import oracle as families

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def logits(model: str | Path, tokens: list[int]) -> torch.Tensor:
    with torch.inference_mode():
        return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(torch.tensor([tokens])).logits[0]


def write_llama() -> None:
    expected = {}
    for name, changes in TINY_VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            expected[name] = logits(write_tiny(Path(folder), **changes), TINY_TOKENS)[TINY_POSITIONS].numpy()
    tokens = AutoTokenizer.from_pretrained(SMALL_MODEL).encode(SMALL_TEXT)
    logprobs = logits(SMALL_MODEL, tokens).log_softmax(-1).numpy()
    expected["small_tokens"] = np.array(tokens, np.int32)
    expected["small_logprobs"] = logprobs[np.arange(len(tokens) - 1), tokens[1:]]
    np.savez_compressed(EXPECTED, **expected)


def hidden_with_input_embeds(model: torch.nn.Module) -> torch.Tensor:
    rows = model.get_input_embeddings()(torch.tensor([encoder_oracle.EMBEDS_TOKENS]))
    given = torch.from_numpy(encoder_oracle.seeded_embeds(rows.shape[-1]))
    rows[0, encoder_oracle.EMBEDS_AT : encoder_oracle.EMBEDS_AT + len(given)] = given
    hidden = model.get_decoder()(inputs_embeds=rows).last_hidden_state
    return hidden[0, encoder_oracle.EMBEDS_POSITIONS, : encoder_oracle.COLUMNS]


@torch.inference_mode()
def write_variant(name: str, folder: Path) -> None:
    families.write_variant(name, folder)
    config, options = AutoConfig.from_pretrained(folder), {}
    if config.model_type.startswith("qwen3_vl"):  # The default encoder would take long to initialize.
        config.vision_config.update({"depth": 1, "hidden_size": 32, "num_heads": 1, "deepstack_visual_indexes": []})
        options = {"config": config}
    auto = AutoModelForImageTextToText if options or config.model_type == "mistral3" else AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    if missing := [key for key in report["missing_keys"] if not re.search("vision|visual|multi_modal", key)]:
        raise ValueError(f"{name} lacks {missing}")
    expected, tokens = {}, torch.tensor([families.TOKENS])
    if name in tiny.FAMILIES and not tiny.text_config(name).get("hidden_size_per_layer_input"):
        expected["inserts"] = hidden_with_input_embeds(model).numpy()
    expected["logits"] = model(tokens).logits[0, families.POSITIONS, : families.COLUMNS].numpy()
    if name in families.MTP_FAMILIES:
        expected["hidden"] = model.model(tokens[:, : families.MTP_PROMPT_LENGTH])[0][0].numpy()
    saved = json.loads(AutoConfig.from_pretrained(folder).to_json_string())
    expected["config"] = np.bytes_(json.dumps({key: value for key, value in saved.items() if key != "vision_config"}))
    np.savez_compressed(families.EXPECTED / f"{name}.npz", **expected)


if __name__ == "__main__":
    if not sys.argv[1:]:
        write_llama()
    for name in sys.argv[1:] or families.VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            write_variant(name, Path(folder))
