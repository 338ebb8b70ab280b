"""Writes GGUF files of a SmolLM2 model, quantized by llama.cpp, for all engines to share."""

import argparse
from pathlib import Path

import llama_cpp

from stoker.models.hub.locate import locate
from tests.checkpoints import write_gguf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face id or a folder")
    parser.add_argument("folder", type=Path)
    parser.add_argument("types", nargs="+", help="such as Q8_0 or Q4_K_M")
    arguments = parser.parse_args()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    stem = Path(arguments.model).name.removesuffix("-Instruct")
    source = write_gguf(locate(arguments.model).path, arguments.folder / f"{stem}-F16.gguf", "F16")
    for name in arguments.types:
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(source.with_name(f"{stem}-{name}.gguf")), settings):
            raise SystemExit(f"llama.cpp could not write {name}")


if __name__ == "__main__":
    main()
