"""The `images` of a message or a prompt."""

from stoker.images.input import Base64, ImageInput, Parts, join_parts


def with_images(text: str, images: list[str] | None, name: str) -> str | Parts:
    """They go before the text. Each is base64, which has no colon, or else a URL."""
    sources = (image if ":" in image[:8] else Base64(image) for image in images or ())
    return join_parts([*(ImageInput(source, f"{name}[{index}]") for index, source in enumerate(sources)), text])
