"""Rewrite the expected values of the models that take an image of any shape. Needs torch, torchvision and transformers.

Run from the project's root: python -m scripts.write_expected_any_size
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor

from scripts.write_expected_images import inputs
from tests.images import samples
from tests.runtimes.native.families.vision_any_size import WRITERS

Values = Iterator[tuple[str, Any]]


def tile_of(given: Any) -> np.ndarray:
    """Puts the first image's patches together again, as [channels, height, width]."""
    if "image_grid_thw" in given:
        _, rows, columns = given["image_grid_thw"][0].tolist()
        patches = given["pixel_values"].numpy().reshape(rows // 2, columns // 2, 2, 2, 3, 2, 4, 4)[..., 0, :, :]
        return patches.transpose(4, 0, 2, 5, 1, 3, 6).reshape(3, 4 * rows, 4 * columns)
    columns, rows = (given["image_position_ids"][0].amax(0) + 1).tolist()
    patches = given["pixel_values"][0, : rows * columns].numpy().reshape(rows, columns, 4, 4, 3)
    return patches.transpose(4, 0, 2, 1, 3).reshape(3, 4 * rows, 4 * columns)


def prepared(family: str, processor: Any) -> Values:
    for size in samples.SIZES:
        given = inputs(processor, samples.user_message(samples.image(samples.noise(size)), "Why?"))
        yield f"{family}.{size}.ids", given["input_ids"][0].numpy()
        yield f"{family}.{size}.shape", (tile := tile_of(given)).shape
        yield f"{family}.{size}.pixels", samples.some_pixels(tile)


def computed(family: str, folder: Path, processor: Any) -> Values:
    model, report = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"] or report["unexpected_keys"]:
        raise ValueError(f"{family}: {report}")
    given = inputs(processor, samples.conversation())
    yield f"{family}.ids", given["input_ids"][0].numpy()
    shapes = given["image_grid_thw"] if "image_grid_thw" in given else given["image_position_ids"]
    features = model.model.get_image_features(given["pixel_values"], shapes, return_dict=True)
    rows = [features.pooler_output[0], *(layer[0] for layer in getattr(features, "deepstack_features", None) or ())]
    yield f"{family}.rows", torch.cat(rows, -1)[::7, ::5].numpy()
    # Without a static cache, gemma4_unified's full layers are bidirectional too, unlike in vLLM and llama.cpp.
    options = {"cache_implementation": "static"} if family == "gemma4_unified" else {}
    reply = model.generate(**given, max_new_tokens=3, output_logits=True, return_dict_in_generate=True, **options)
    yield f"{family}.tokens", reply.sequences[0, -3:].numpy()
    yield f"{family}.logprobs", torch.cat(reply.logits).log_softmax(-1).numpy()


def values(root: Path) -> Values:
    for family, write in WRITERS.items():
        processor = AutoProcessor.from_pretrained(folder := write(root / family))
        if family != "gemma4_unified":  # It has no PIL processor, and its pixels can differ by a level.
            processor.image_processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
        if family in samples.ANY_SIZE_PROCESSORS:
            yield from prepared(family, processor)
        yield from computed(family, folder, processor)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        np.savez_compressed(samples.EXPECTED_ANY_SIZE, **dict(values(Path(scratch))))
