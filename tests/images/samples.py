"""The images and conversations that both the tests and transformers are given."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image

EXPECTED = Path(__file__).parents[1] / "data" / "images.npz"
EXPECTED_ANY_SIZE = EXPECTED.with_name("images_any_size.npz")
ANY_SIZE_PROCESSORS = ["qwen3_vl", "gemma4"]  # The other families share these two.
REAL_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
UNQUANTIZED = {"weights": "bf16", "threads": 1}
SIZES = [(90, 60), (61, 333), (300, 300), (301, 299), (700, 9), (5, 3)]
REAL_SIZE = (1170, 2532)


def noise(size=(40, 30), seed=0):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (size[1], size[0], 3), np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{encoded(data)}"


def text(words):
    return {"type": "text", "text": words}


def image(source, **fields):
    return {"type": "image", "image": source, **fields}


def user_message(*parts):
    return [{"role": "user", "content": [text(part) if isinstance(part, str) else part for part in parts]}]


def conversation():
    return [
        {"role": "system", "content": [text("Be brief.")]},
        *user_message(image(noise((200, 40), 1)), "What is this? "),
        {"role": "assistant", "content": [text("Noise.")]},
        *user_message("And ", image(noise((20, 90), 2)), " or this?"),
    ]


def some_pixels(tile):
    return tile.ravel()[np.linspace(0, tile.size - 1, 40).astype(int)]


def subsample(pixels):
    """A few pixels from all over each tile, and the tile's mean."""
    step = pixels.shape[-1] // 4 - 1
    return np.hstack([pixels[..., ::step, ::step].reshape(len(pixels), -1), pixels.mean((1, 2, 3))[:, None]])
