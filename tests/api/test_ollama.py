import json

import ollama
import pytest

from tests.servers import user, wait_until

QUESTION = "What is the capital of France?"
GREEDY = {"temperature": 0, "num_predict": 4}


def test_chat_and_generate_give_the_same_answer_streamed_or_not(server, small_model_path):
    options = {"temperature": 0, "num_predict": -1, "num_ctx": 32768, "seed": -1, "repeat_last_n": 64}
    whole = server.ollama.chat("any", user(QUESTION), options=options, think=False, format="", keep_alive="-5m")
    *parts, last = server.ollama.generate("any", QUESTION, options=options, stream=True)
    assert "Paris" in whole.message.content
    assert "".join(part.response for part in parts) == whole.message.content
    assert not any(part.done for part in parts)
    for end in (whole, last):
        assert (end.done, end.done_reason, end.model) == (True, "stop", small_model_path.name)
        assert (end.prompt_eval_count, end.eval_count) == (whole.prompt_eval_count, whole.eval_count)
        assert end.total_duration >= end.eval_duration > 1


def test_a_cache_hit_does_not_change_the_prompt_count_and_streaming_is_the_default(server):
    responses = [server.post("/api/chat", messages=user("Terns dive. " * 50), options=GREEDY) for _ in range(2)]
    cold, warm = (json.loads(response.text.splitlines()[-1]) for response in responses)
    assert responses[0].headers["content-type"] == "application/x-ndjson"
    assert cold["prompt_eval_count"] == warm["prompt_eval_count"] > 200
    assert warm["prompt_eval_count"] - 32 <= warm["prompt_eval_cached_count"] < warm["prompt_eval_count"]


def test_raw_and_the_options_mean_what_they_do_on_completions(server):
    prompt, shared = "<|im_start|>user\nOwls", {"temperature": 1.2, "seed": 5, "top_p": 0.9, "presence_penalty": 1}
    options = shared | {"num_predict": 6, "repeat_penalty": 1.3, "top_k": 20}
    ours = server.ollama.generate("any", prompt, raw=True, options=options, logprobs=True, top_logprobs=2)
    extra = {"repetition_penalty": 1.3, "top_k": 20}
    (theirs,) = server.complete(prompt, max_tokens=6, logprobs=0, extra_body=extra, **shared).choices
    assert (ours.response, ours.done_reason) == (theirs.text, theirs.finish_reason)
    assert [entry.logprob for entry in ours.logprobs] == theirs.logprobs.token_logprobs
    assert {len(entry.top_logprobs) for entry in ours.logprobs} == {2}


def test_format_constrains_the_text(server):
    reply = server.ollama.chat("any", user(QUESTION), format={"const": {"bird": "owl"}})
    assert json.loads(reply.message.content) == {"bird": "owl"}
    assert server.ollama.generate("any", QUESTION, format="json", options=GREEDY).response.lstrip().startswith("{")


def test_a_context_continues_the_conversation(server):
    options = {"temperature": 0, "num_predict": 30}
    first = server.ollama.generate("any", f"My owl is called Plop. {QUESTION}", system="Be brief.", options=options)
    assert len(first.context) == first.prompt_eval_count + first.eval_count
    *_, second = server.ollama.generate(
        "any", "And my owl?", system="Be brief.", context=first.context, options=options, stream=True
    )
    messages = [{"role": "system", "content": "Be brief."}, *user(f"My owl is called Plop. {QUESTION}")]
    messages += [{"role": "assistant", "content": first.response}, *user("And my owl?")]
    prompt = server.post("/apply-template", messages=messages).json()["prompt"]
    assert server.post("/detokenize", tokens=second.context[: second.prompt_eval_count]).json()["content"] == prompt
    assert second.context[: len(first.context)] == first.context
    other = server.ollama.generate("any", "Hi", system="My owl", context=first.context, options={"num_predict": 1})
    assert "system\nMy owl<" in server.post("/detokenize", tokens=other.context).json()["content"]


@pytest.mark.parametrize("path", ["/api/generate", "/api/chat", "/api/embed", "/v1/models/unload"])
def test_another_name_does_not_unload_the_only_model(server, path):
    response = server.post(path, model="no-such-model", keep_alive=0)
    assert (response.status_code, "not found" in response.text, len(server.engines)) == (404, True, 1)


def test_a_request_without_a_prompt_loads_or_unloads(server, small_model_path):
    assert server.ollama.generate("any").done_reason == server.ollama.chat("any").done_reason == "load"
    (only,) = server.ollama.generate(f"{small_model_path.name}:latest", "", keep_alive=0, stream=True)
    assert (only.done, only.done_reason, only.response) == (True, "unload", "")
    wait_until(lambda: not server.engines)
    assert (server.ollama.ps().models, server.http.get("/health").status_code) == ([], 200)
    assert server.ollama.generate("any", QUESTION, options=GREEDY).load_duration > 0
    assert server.ollama.ps().models[0].expires_at.year == 2300


def test_the_model_information_routes(server, small_model_path):
    (listed,), (running,), shown = server.ollama.list().models, server.ollama.ps().models, server.ollama.show("any")
    assert listed.model == running.name == small_model_path.name
    assert listed.size == (small_model_path / "model.safetensors").stat().st_size
    assert (listed.details.family, listed.details.parameter_size) == ("llama", "134.52M")
    assert running.expires_at > listed.modified_at
    assert running.context_length == shown.modelinfo["llama.context_length"] == 512
    assert "num_ctx 512" in shown.parameters.splitlines()
    assert (shown.capabilities, ".Suffix" in shown.template) == (["completion", "tools"], False)
    assert server.post("/api/show", name=listed.model).json()["template"] == shown.template
    assert all(part.isdigit() for part in server.http.get("/api/version").json()["version"].split("."))


BAD = {
    "options.num_predict": {"options": {"num_predict": "many"}},
    "options.repeat_penalty": {"options": {"repeat_penalty": 0}},
    "options.repeat_last_n": {"options": {"repeat_penalty": 1.2, "repeat_last_n": -2}},
    "options.mirostat": {"options": {"mirostat": 2}},
    "options.stop": {"options": {"stop": [1]}},
    "format": {"format": {"$ref": "#/$defs/no"}},
    "keep_alive": {"keep_alive": "soon"},
    "think": {"think": "vastly"},
    "images[0]": {"images": ["AA=="]},
    "context": {"context": [900000]},
    "session": {"session": {"id": "a"}},
    "tool_choice": {"tool_choice": "required"},
    "template": {"template": "{{ .Prompt }}"},
    "system": {"raw": True, "system": "s"},
    "suffix": {"suffix": "end"},
    "your prompt": {"prompt": " a" * 600},
    "messages[0].images[0]": {"messages": [{"role": "user", "images": ["AA=="]}]},
    "messages[0].role": {"messages": [{"role": "owl"}]},
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_field_is_refused_under_ollamas_name_for_it(server, name):
    fields = BAD[name]
    response = (
        server.post("/api/chat", **fields)
        if "messages" in fields
        else server.post("/api/generate", **{"prompt": "Hi"} | fields)
    )
    assert response.status_code == 400
    assert name in response.json()["error"]


def test_an_unknown_route_has_ollamas_error_shape(server):
    with pytest.raises(ollama.ResponseError) as caught:
        server.ollama.push("any")
    assert caught.value.status_code == 404
    assert caught.value.error.startswith("Not Found: POST /api/push; this server never uploads a model")
