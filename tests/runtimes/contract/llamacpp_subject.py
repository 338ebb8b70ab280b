from functools import partial

from tests.checkpoints import write_gguf, write_tiny
from tests.runtimes.contract.subjects import Subject
from tests.runtimes.native.families.gguf_writer import convert, plain_vocabulary, write
from tests.runtimes.native.families.tiny import VOCAB, seeded_tensors, text_config


def write_plain(folder):
    def complete_vocabulary(writer):
        writer.add_token_merges(["t 1"])

    return write_gguf(write_tiny(folder), folder / "tiny.gguf", "F32", edit=complete_vocabulary)


def write_family(name, folder):
    config = text_config(name)
    metadata, tensors = convert(config, seeded_tensors(config))
    return write(folder / "tiny.gguf", metadata | plain_vocabulary(VOCAB), tensors)


def write_small(source, folder):
    return write_gguf(source, folder / "small.gguf", "Q8_0")


NEEDS = "llama_cpp"
_subject = partial(Subject, tolerance=0.01, drift=0.08)  # its attention sums in half precision
SUBJECTS = [
    _subject(name="plain", write=write_plain),
    _subject(name="windowed", write=partial(write_family, "gemma3"), reference="gemma3"),
    _subject(name="hybrid", write=partial(write_family, "qwen3_5"), reference="qwen3_5"),
]
