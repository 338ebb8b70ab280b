"""Builds a model's graph without reading its matrices. Run as a module, it prints why that fails, if it does."""

import os
import sys
from pathlib import Path

from stoker.errors import ModelError
from stoker.graph.graph import Graph
from stoker.models.checkpoint import Checkpoint
from stoker.models.families import DECODERS, find_encoder
from stoker.models.families.vision.config import VISION
from stoker.models.footprint import native_kv_bits
from stoker.models.pooling import read_pooling
from stoker.models.reader import open_checkpoint
from stoker.models.speech import read_speech
from stoker.options import EngineOptions
from stoker.runtimes.native.architectures import find_graph
from stoker.runtimes.native.layers.builder import ModelBuilder
from stoker.runtimes.native.pooling import check_pooler, decoder_body
from stoker.runtimes.native.weights.parameters import Parameters

_OPTIONS = EngineOptions(speculate="off")  # A model also runs without its MTP head.


def graph_refusal(path: Path) -> str:
    """Finds what the config alone does not show: a tensor that is missing, unknown or of another shape."""
    try:
        checkpoint = open_checkpoint(path)
        if pooling := read_pooling(checkpoint):
            check_pooler(checkpoint, _OPTIONS, pooling)
        read_speech(checkpoint)
        if not find_encoder(checkpoint.config):
            _build_decoder(decoder_body(checkpoint, pooling) if pooling else checkpoint, headless=bool(pooling))
    except (ModelError, ValueError) as error:
        return str(error).removeprefix(f"{path}: ").removeprefix(f"{path}{os.sep}")
    return ""


def _build_decoder(checkpoint: Checkpoint, *, headless: bool) -> None:
    family = DECODERS[checkpoint.model_type]
    config = checkpoint.parse_config(family.config)
    params = Parameters(checkpoint, "q8", config.norm_offset)
    kv_bits = native_kv_bits(checkpoint, _OPTIONS)
    model = ModelBuilder(config, params, Graph(), config.max_position_embeddings, _OPTIONS, kv_bits, headless)
    find_graph(family.graph)(model)
    params.ignore_module(VISION)
    params.check_all_used()


if __name__ == "__main__":
    print(graph_refusal(Path(sys.argv[1])))
