"""Rewrite the expected pixels, prompt ids and log-probabilities for images. Needs torch and transformers.

Run from the project's root: python -m scripts.write_expected_images
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from stoker.models.hub.locate import locate
from tests.images import samples
from tests.runtimes.native.families.vision import WRITERS

Values = Iterator[tuple[str, Any]]


def inputs(processor: Any, messages: list[dict[str, Any]], **options: Any) -> Any:
    images = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=prompt, images=images, add_special_tokens=False, return_tensors="pt", **options)


def prepared(name: str, processor: Any, size: tuple[int, int]) -> Values:
    for detail in ("auto", "low"):
        options = {"do_image_splitting": False} if detail == "low" and name != "gemma3" else {}
        given = inputs(processor, samples.user_message(samples.image(samples.noise(size)), "Why?"), **options)
        yield f"{name}.{size}.{detail}.ids", given["input_ids"][0].numpy()
        yield f"{name}.{size}.{detail}.pixels", samples.subsample(given["pixel_values"].flatten(0, -4).numpy())


def values(root: Path) -> Values:
    for family, write in WRITERS.items():
        processor = AutoProcessor.from_pretrained(folder := write(root / family), backend="pil")
        for size in samples.SIZES:
            yield from prepared(family, processor, size)
        given = inputs(processor, samples.conversation())
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        yield f"{family}.ids", given["input_ids"][0].numpy()
        yield f"{family}.logprobs", model(**given).logits[0, -1].log_softmax(-1).numpy()
    real = AutoProcessor.from_pretrained(locate(samples.REAL_MODEL).path, backend="pil")
    yield from prepared("real", real, samples.REAL_SIZE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        np.savez_compressed(samples.EXPECTED, **dict(values(Path(scratch))))
