import pytest

from tests.api.tools import ADD
from tests.servers import user

TEXT = "<|im_start|>An 🦉"


def test_text_goes_to_tokens_and_back_under_both_sets_of_names(server, tokenizer):
    ids = tokenizer.encode(TEXT)
    assert server.post("/tokenize", content=TEXT).json()["tokens"] == ids
    assert server.post("/tokenize", prompt=TEXT, add_special_tokens=False).json()["tokens"] == ids
    assert server.post("/detokenize", tokens=ids).json() == {"content": TEXT, "prompt": TEXT}
    plain = server.post("/tokenize", content=TEXT, parse_special=False, with_pieces=True).json()["tokens"]
    assert tokenizer.control_ids.isdisjoint(token["id"] for token in plain)
    pieces = [token["piece"] for token in plain]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == TEXT.encode()


def test_the_applied_template_counts_like_the_chat(server):
    prompt = server.post("/apply-template", messages=user("Hi"), tools=[ADD]).json()["prompt"]
    usage = server.chat(user("Hi"), tools=[ADD], max_tokens=0).usage
    assert len(server.post("/tokenize", content=prompt).json()["tokens"]) == usage.prompt_tokens


def test_the_tokenizers_and_the_servers_properties(server, tokenizer):
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", tokenizer.chat_template)
    assert server.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 512


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/tokenize", {}, "content"),
        ("/tokenize", {"prompt": 7}, "prompt"),
        ("/tokenize", {"content": "a", "add_special": 1}, "add_special"),
        ("/detokenize", {"tokens": [900000]}, "tokens"),
        ("/apply-template", {"messages": user("Hi"), "add_generation_prompt": False}, "add_generation_prompt"),
    ],
)
def test_a_bad_field_is_named(server, path, fields, param):
    response = server.post(path, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
