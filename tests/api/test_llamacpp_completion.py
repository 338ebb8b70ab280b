import json

import pytest

from stoker.api.body import BodyDecoder
from stoker.api.llamacpp.completion import LlamaCppBody, read_sampling

PROMPT = "One, two, three,"
SEEDED = {"seed": 11, "temperature": 0.9}


def complete(server, **fields):
    response = server.post("/completion", **{"prompt": PROMPT, "n_predict": 6} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_it_samples_like_the_openai_route(server, tokenizer):
    reply = complete(server, **SEEDED, n_probs=2, return_tokens=True, ignore_eos=True)
    choice = server.complete(PROMPT, max_tokens=6, logprobs=2, **SEEDED, extra_body={"ignore_eos": True}).choices[0]
    assert reply["content"] == choice.text
    assert [entry["logprob"] for entry in reply["completion_probabilities"]] == choice.logprobs.token_logprobs
    assert [entry["id"] for entry in reply["completion_probabilities"]] == reply["tokens"]
    assert (reply["stop"], reply["stop_type"], reply["tokens_predicted"]) == (True, "limit", 6)
    timings = reply["timings"]
    assert timings["cache_n"] + timings["prompt_n"] == reply["tokens_evaluated"] == len(tokenizer.encode(PROMPT))


def test_a_stream_adds_up_to_the_reply(server):
    fields = {"prompt": PROMPT, "n_predict": 6, "temperature": 0, "stop": [" five"], "mirostat": 0}
    whole = complete(server, **fields, return_tokens=True)
    text = server.post("/completion", stream=True, **fields).text
    *pieces, last = (json.loads(event.removeprefix("data: ")) for event in text.removesuffix("\n\n").split("\n\n"))
    assert "".join(piece["content"] for piece in pieces) == whole["content"] == " four,"
    assert [token for piece in pieces for token in piece["tokens"]] == whole["tokens"]
    assert not any(piece["stop"] for piece in pieces)
    assert (last["content"], last["stop"], last["stop_type"], last["stopping_word"]) == ("", True, "word", " five")


def test_each_prompt_gets_a_result(server, tokenizer):
    text, ids = complete(server, prompt=[PROMPT, tokenizer.encode(PROMPT)], n_predict=2, temperature=0)
    assert (text["index"], ids["index"], text["content"]) == (0, 1, ids["content"])


def test_a_schema_constrains_the_content(server):
    reply = complete(server, json_schema={"enum": ["owl"]}, grammar="", n_predict=20)
    assert (json.loads(reply["content"]), reply["stop_type"]) == ("owl", "eos")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"n_predict": -1, "seed": -1, "temperature": -1, "typical_p": 1.0}, {"temperature": 0, "typical_p": 1}),
        ({"logit_bias": [[5, False], [6, 1.5]]}, {"logit_bias": {5: -100, 6: 1.5}}),
        ({"logit_bias": {"5": 2}}, {"logit_bias": {5: 2}}),
        ({"samplers": "edskfypmxt", "top_k": 4, "repeat_last_n": 64}, {"top_k": 4, "repeat_last_n": 64}),
        ({"samplers": ["top_k", "penalties", "infill"], "top_k": 4, "top_p": 0.5, "temperature": 0.1, "tfs_z": 0.5},
         {"top_k": 4, "top_p": 1, "temperature": 1, "min_p": 0.5, "typical_p": 1, "tfs_z": 1, "top_n_sigma": -1,
          "xtc_probability": 0, "dynatemp_range": 0, "dry_multiplier": 0}),
        ({"repeat_penalty": 1.1, "repeat_last_n": 0},
         {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "repeat_last_n": 0}),
    ],
)  # fmt: skip
def test_sampling_fields(fields, expected):
    assert read_sampling(BodyDecoder(LlamaCppBody).decode(dict(fields))) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"mirostat": 2},
        {"lora": [{"id": 0, "scale": 0.5}]},
        {"image_data": [{"id": 1, "data": "AA=="}]},
        {"session": {"id": "a"}},
        {"samplers": ["top_q"]},
        {"n_cmpl": 0},
        {"n_probs": 21},
        {"n_predict": "many"},
        {"n_indent": -1},
        {"logit_bias": [["owl", 1]]},
        {"repeat_last_n": -2, "repeat_penalty": 1.1},
        {"prompt": [1, "a"]},
        {"grammar": "root ::= ("},
    ],
)
def test_refusals_name_the_field(server, fields):
    response = server.post("/completion", **{"prompt": PROMPT, "n_predict": 1} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))
