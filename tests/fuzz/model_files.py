"""A model's files are summarized, as for a list of models, or refused with a ModelError."""

import json
import math
import os
import struct
from contextlib import suppress

import msgspec

from stoker.errors import ModelError
from stoker.models.formats.lora import read_lora
from stoker.models.formats.lora_files import base_model_of
from stoker.models.reader import open_checkpoint, summarize
from stoker.options import EngineOptions
from tests.adapters import seeded_factors, write_gguf_adapter, write_peft
from tests.checkpoints import write_tiny
from tests.fuzz.target import Target
from tests.runtimes.native.families import gguf_writer
from tests.runtimes.native.families.tiny import FAMILIES, seeded_tensors, text_config, write_family

FILE_BYTES = 2 << 30  # A real file is large, so a wrong length can be huge and still lie within it.
GENAI = {
    "model": {
        "type": "phi3",
        "vocab_size": 203,
        "context_length": 8192,
        "eos_token_id": [2],
        "decoder": {"filename": "model.onnx", "head_size": 16, "hidden_size": 64, "session_options": {"a.b": "1"}}
        | {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2},
    },
    "search": {"do_sample": True, "top_k": 5, "temperature": 0.5},
}


class _Offsets(msgspec.Struct):
    data_offsets: tuple[int, int]


def write_sparse(file, header, end=b"\xff" * 64):
    """Without `end`, a header that is cut short would go on in the zeros, up to the reader's limits."""
    file.write_bytes(header + end)
    os.truncate(file, FILE_BYTES)


def check_summary(path):
    with suppress(ModelError):
        msgspec.json.encode(summarize(path, EngineOptions()))


def _converted():
    for name in FAMILIES:
        config = text_config(name)
        metadata, tensors = gguf_writer.convert(config, seeded_tensors(config))
        yield metadata | gguf_writer.plain_vocabulary(3) | {"general.sampling.temp": 0.5}, tensors


def gguf_header(folder):
    file, seeds = folder / "model.gguf", []
    for metadata, tensors in _converted():
        start = min(one.offset for one in open_checkpoint(gguf_writer.write(file, metadata, tensors)).tensors.values())
        seeds.append(file.read_bytes()[:start])

    def check(data):
        file.write_bytes(data)
        check_summary(file)
        write_sparse(file, data)
        check_summary(file)

    return Target(check, seeds)


def gguf_keys(folder):
    """The header is always well-formed, so its values reach each family's reader."""

    def check(data):
        try:
            file = gguf_writer.write(folder / "model.gguf", msgspec.msgpack.decode(data), {})
        except (ValueError, TypeError, KeyError, AttributeError, struct.error, ArithmeticError, MemoryError):
            return  # GGUF cannot hold these values.
        check_summary(file)
        with suppress(ModelError):
            assert all(map(math.isfinite, open_checkpoint(file).sampling_defaults.values()))

    return Target(check, [msgspec.msgpack.encode(metadata) for metadata, _ in _converted()], codec=msgspec.msgpack)


def safetensors_header(folder):
    file = write_tiny(folder, num_hidden_layers=1) / "model.safetensors"
    whole = file.read_bytes()

    def check(data):
        write_sparse(file, data)
        check_summary(folder)
        write_sparse(file, len(data).to_bytes(8, "little") + data)
        check_summary(folder)
        with suppress(ModelError):
            for tensor in open_checkpoint(folder).tensors.values():
                entry = msgspec.json.decode(data, type=dict[str, msgspec.Raw])[tensor.name]
                start, end = msgspec.json.decode(entry, type=_Offsets).data_offsets
                assert tensor.size == end - start

    header = whole[: 8 + int.from_bytes(whole[:8], "little")]
    return Target(check, [header, header[8:]], [b'"F16"', b'"BF16"', b'"I64"', b'"__metadata__"'], msgspec.json)


def config_files(folder):
    """The input is a safetensors model's config and its index of shards, and an ONNX export's config of each kind."""
    seeds = [(write_family(name, folder / name) / "config.json").read_bytes() for name in FAMILIES]
    seeds += [json.dumps(seed).encode() for seed in (GENAI, {"weight_map": {"a": "model.safetensors"}})]
    files = [folder / "plain/config.json", folder / "index/model.safetensors.index.json"]
    for file in files:
        write_tiny(file.parent, num_hidden_layers=1)
    for file in (folder / "optimum/config.json", folder / "genai/genai_config.json"):
        file.parent.mkdir()
        file.with_name("model.onnx").touch()
        files.append(file)

    def check(data):
        for file in files:
            file.write_bytes(data)
            check_summary(file.parent)

    return Target(check, seeds, [b"\\ud800", b"\\u0000", b"NaN", b"Infinity", b"9" * 40], msgspec.json)


def adapter_files(folder):
    """The input is a peft adapter's config, and a GGUF adapter."""
    factors = seeded_factors({"model.layers.0.mlp.up_proj": (2, 2)}, rank=1)
    config = write_peft(folder, factors, rank_pattern={"up_proj": 1}, use_rslora=True) / "adapter_config.json"
    file = write_gguf_adapter(folder / "adapter.gguf", {"model_type": "llama", "num_hidden_layers": 1}, factors)

    def check(data):
        for written, path in ((config, folder), (file, file)):
            written.write_bytes(data)
            with suppress(ModelError):
                base_model_of(path)
                assert all(math.isfinite(module.scale) for module in read_lora(path).modules.values())

    return Target(check, [config.read_bytes(), file.read_bytes()], [b"NaN", b"9" * 40, b"alpha_pattern"], msgspec.json)
