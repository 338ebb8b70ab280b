import json

import stoker
from stoker.models.reader import open_checkpoint
from stoker.models.suppressed_tokens import suppressed_tokens
from tests.runtimes.native.families.gguf_writer import convert, plain_vocabulary, write
from tests.runtimes.native.families.tiny import VOCAB, seeded_tensors, text_config, write_family


def test_a_model_never_generates_them(tmp_path):
    config, allowed = text_config("qwen3", vocab_size=300), {33, 34, 35}
    metadata, tensors = convert(config, seeded_tensors(config))
    metadata |= plain_vocabulary(300) | {"tokenizer.ggml.suppress_tokens": sorted(set(range(300)) - allowed)}
    with stoker.load(write(tmp_path / "tiny.gguf", metadata, tensors), threads=1) as model:
        for fields in ({"temperature": 0}, {"min_tokens": 5, "logit_bias": {7: 100}, "bad_words": ["xy"]}):
            assert set(model.complete("ab", max_tokens=20, seed=1, **fields).result().token_ids) <= allowed
        assert model.complete("ab", regex="xyz", max_tokens=3).result().text == "xyz"


def test_a_generation_config_lists_them_and_what_is_left_out_is_logged(tmp_path, caplog):
    file = write_family("qwen3", tmp_path) / "generation_config.json"
    settings = {"suppress_tokens": [5, VOCAB], "bad_words_ids": [[6], [7, 8], [10]], "begin_suppress_tokens": [9]}
    file.write_text(json.dumps(settings | {"eos_token_id": 10}))
    assert suppressed_tokens(open_checkpoint(tmp_path)) == {5, 6}
    assert "begin_suppress_tokens, the bad_words_ids of several tokens" in caplog.text
    file.write_text('{"suppress_tokens": ["five"]}')
    assert not suppressed_tokens(open_checkpoint(tmp_path))
    assert "`$.suppress_tokens[0]`; no token is suppressed" in caplog.text
