"""The samplers of llama.cpp and vLLM reach the engine from every dialect."""

import pytest

from tests.api.test_warnings import ROUTES, body

WORDS = "one two three four five six seven eight nine ten"


def with_fields(path, text, limit, **fields):
    given = body(path, text, limit)
    return given | ({"options": given["options"] | fields} if "options" in given else fields)


@pytest.mark.parametrize("path", ROUTES)
def test_a_bad_word_is_not_written(server, path):
    def reply(**fields):
        response = server.post(path, **with_fields(path, "The capital of France is", 10, temperature=0, **fields))
        assert (response.status_code, "warnings" in response.text) == (200, False)
        return response.text

    assert " Paris" in reply()
    assert " Paris" not in reply(bad_words=["Paris"], dry_multiplier=0.1, dry_sequence_breakers=["x"], typical_p=0.9)


def test_sequence_breakers_may_be_json_text(server):
    def reply(breakers):
        fields = {"temperature": 0, "dry_multiplier": 5, "dry_sequence_breakers": breakers}
        return server.post("/v1/completions", **with_fields("/v1/completions", f"{WORDS}\n{WORDS[:18]}", 2, **fields))

    texts = [reply(breakers).json()["choices"][0]["text"] for breakers in (["four"], '["four"]', "[]")]
    assert texts[0] == texts[1] != texts[2]
    assert reply("four").status_code == 400


def test_ollamas_repeat_window_covers_only_the_last_tokens(server):
    def reply(**options):
        options |= {"temperature": 0, "num_predict": 3}
        return server.ollama.generate("any", f"{WORDS}\n{WORDS}\n{WORDS[:7]}", raw=True, options=options).response

    assert reply(repeat_penalty=2, repeat_last_n=2) == reply() == " three four five"
    assert reply(repeat_penalty=2, repeat_last_n=64) == reply(repeat_penalty=2) != reply()


@pytest.mark.parametrize("path", ROUTES)
def test_an_invalid_field_is_refused_unless_its_sampler_is_off(server, path):
    for fields in ({"dry_base": 0.5, "dry_multiplier": 1}, {"bad_words": [""]}, {"bad_words": "a"}, {"typical_p": 2}):
        response = server.post(path, **with_fields(path, "Hi", 1, **fields))
        assert (response.status_code, next(iter(fields)) in response.text) == (400, True)
    assert "dry_base was ignored" in server.post(path, **with_fields(path, "Hi", 1, dry_base=0.5)).text
