import re
import sys

import pytest

from tests.cli.commands import error_line, run_here
from tests.extras import need
from tests.runtimes.native.families.gguf_writer import convert, plain_vocabulary, write
from tests.runtimes.native.families.tiny import seeded_tensors, text_config


def write_model(file, **keys):
    config = text_config("qwen3", vocab_size=300)
    metadata, tensors = convert(config, seeded_tensors(config))
    return write(file, metadata | plain_vocabulary(300) | keys, tensors)


def compare(*arguments):
    result = run_here("compare", *arguments, "--max-tokens", 8, "--threads", 1)
    assert result.returncode == 0, result.stderr
    return result.stdout, float(re.search(r"differ by (\S+)", result.stdout)[1])


def test_a_gguf_file_is_compared_with_llama_cpp(tmp_path):
    need("llama_cpp", "llamacpp")
    model, text = write_model(tmp_path / "a.gguf"), tmp_path / "text.txt"
    text.write_text("one two three", encoding="utf-16")
    output, error = compare(model, "--file", text)
    assert error < 0.01
    assert re.findall("the same .*", output) == [
        "the same 13 tokens", "the same at 20 of 20 positions", "the same for 8 of 8 tokens"
    ]  # fmt: skip

    other = write_model(tmp_path / "b.gguf", **{"qwen3.rope.freq_base": 5.0, "tokenizer.ggml.add_bos_token": True})
    output, error = compare(model, "--reference", other)
    assert error > 0.1
    assert "differs from token 0, at 'The '" in output


@pytest.mark.slow
def test_a_folder_is_compared_with_transformers(small_model_path):
    pytest.importorskip("torch")
    output, error = compare(small_model_path, "--weights", "bf16")
    assert error < 0.01
    assert "the same for 8 of 8 tokens" in output


def test_the_missing_extra_is_named(small_model_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "[bench]" in error_line(run_here("compare", small_model_path))
