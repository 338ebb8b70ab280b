"""Scored ids, prompt embeddings, hidden states and logit processors, through the library and the routes."""

import os
import signal

import numpy as np
import pytest

import stoker
from stoker.engine.sampling.logit_processors import ENTRY_POINTS, LogitProcessors
from tests.probe_oracle import EMBEDS, EXPECTED, SCORED, TOKENS, write_model
from tests.servers import COMPLETIONS, serving_here

PROBES = {"token_ids_logprob": SCORED, "return_hidden_states": True, "temperature": 0, "ignore_eos": True}
PROCESSORS = """
def count_up(logits, prompt_ids, output_ids, params):
    logits[[*prompt_ids, *output_ids][-1] + params["step"]] = 1000
    return logits

def count_calls(logits, prompt_ids, output_ids, params):
    params["calls"] += 1
    logits[params["calls"]] = 1000
    return logits
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probed")
    (folder / "mine.py").write_text(PROCESSORS)
    with pytest.MonkeyPatch.context() as patch:
        (package := folder / "mine-1.dist-info").mkdir()
        (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
        (package / "entry_points.txt").write_text(f"[{ENTRY_POINTS}]\npackaged = mine:count_up\n")
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        flagged = [f"flagged={folder}/mine.py:count_up", f"calls={folder}/mine.py:count_calls"]
        with stoker.load(write_model(folder / "model"), weights="bf16", logit_processors=flagged) as model:
            yield model


@pytest.fixture(scope="module")
def server(model):
    with serving_here(model._pipeline) as clients:
        yield clients


def test_scores_and_hidden_states_are_those_of_transformers_cold_or_warm(model):
    expected = np.load(EXPECTED)
    cold, warm = (model.complete(TOKENS, echo=True, max_tokens=0, **PROBES).result().choices[0] for _ in range(2))
    assert cold == warm
    np.testing.assert_allclose(cold.hidden_states, expected["input_ids.hidden"], atol=0.02)
    np.testing.assert_allclose(cold.token_ids_logprobs, expected["input_ids.scores"], atol=0.02)
    only_next = model.complete(TOKENS, max_tokens=0, token_ids_logprob=SCORED).result()
    assert (only_next.choices[0].token_ids_logprobs, only_next.usage.cached_tokens) == (
        cold.token_ids_logprobs[-1:],
        32,
    )


def test_prompt_embeddings_give_what_transformers_gives_and_share_no_state_with_others(model):
    expected = np.load(EXPECTED)
    reply = model.complete(input_embeds=EMBEDS, max_tokens=1, **PROBES).result()
    np.testing.assert_allclose(reply.choices[0].hidden_states, expected["inputs_embeds.hidden"], atol=0.02)
    np.testing.assert_allclose(reply.choices[0].token_ids_logprobs, expected["inputs_embeds.scores"][-1:], atol=0.02)
    prompts = [{"input_embeds": EMBEDS}, {"input_embeds": -EMBEDS}, {"prompt": [0] * len(EMBEDS)}]
    usages = [model.complete(**one, max_tokens=1).result().usage for one in prompts]
    assert [(usage.prompt_tokens, usage.cached_tokens) for usage in usages] == [(40, 32), (40, 0), (40, 0)]


def test_a_reply_has_the_same_extra_outputs_as_its_tokens_in_a_prompt_even_across_a_crash(model):
    completion = model.complete(input_embeds=EMBEDS, max_tokens=600, **PROBES)
    next(completion)
    os.kill(model._pipeline.engine.pids[0], signal.SIGKILL)
    assert completion.result().choices == model.complete(input_embeds=EMBEDS, max_tokens=600, **PROBES).result().choices

    reply = model.complete(TOKENS, max_tokens=9, **PROBES).result().choices[0]
    whole = model.complete(TOKENS + reply.token_ids[:-1], echo=True, max_tokens=0, **PROBES).result().choices[0]
    assert (reply.hidden_states, reply.token_ids_logprobs) == (whole.hidden_states, whole.token_ids_logprobs[-9:])


def test_a_stop_string_truncates_extra_outputs_with_the_tokens(model):
    (letter,) = model.tokenize("a")
    reply = model.complete(TOKENS, stop="aaa", logit_bias={letter: 100}, max_tokens=50, **PROBES).result().choices[0]
    assert (len(reply.token_ids), len(reply.token_ids_logprobs), len(reply.hidden_states)) == (3, 3, len(TOKENS) + 2)


def test_the_route_gives_the_same_streamed_or_not(model, server):
    fields = {"input_embeds": EMBEDS.tolist(), "max_tokens": 3, **PROBES}
    expected = model.complete(**fields).result().choices[0]
    for choice in (server.post(COMPLETIONS, **fields).json(), server.events(COMPLETIONS, **fields)[-1]):
        assert choice["choices"][0]["hidden_states"] == expected.hidden_states
        assert choice["choices"][0]["token_ids_logprobs"] == expected.token_ids_logprobs


@pytest.mark.parametrize("name", ["flagged", "packaged"])
def test_a_registered_processor_steers_the_reply_but_not_its_logprobs(model, name):
    steering = {"custom_logit_processor": name, "custom_params": {"step": 2}}
    reply = model.complete([10], max_tokens=3, logprobs=True, **steering).result()
    assert reply.token_ids == [12, 14, 16]
    assert reply.logprobs[0].logprob < -0.5


def test_a_processor_that_fails_ends_only_its_request(model):
    restarts = model._pipeline.engine.restarts
    with pytest.raises(stoker.EngineError, match=r"flagged raised KeyError\('step'\)"):
        model.complete([10], custom_logit_processor="flagged").result()
    assert model._pipeline.engine.restarts == restarts


@pytest.mark.parametrize("entry", ["nameless", "a=no.such.module:f", "a=missing.py:f", "a=math:pi"])
def test_a_processor_that_cannot_be_loaded_is_named(entry):
    with pytest.raises(stoker.ModelError, match=entry):
        LogitProcessors([entry])


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("custom_logit_processor", {"custom_logit_processor": "os:system"}),
        ("custom_params", {"custom_params": {"step": 1}}),
        ("custom_params", {"custom_logit_processor": "flagged", "custom_params": {"resumed": 1}}),
        ("token_ids_logprob", {"token_ids_logprob": [10**6]}),
        ("input_embeds", {"input_embeds": [[0.0]], "prompt": None}),
        ("input_embeds", {"input_embeds": [[1e300] * 64], "prompt": None}),
        ("prompt", {"input_embeds": [[0.0] * 64]}),
        ("prompt_embeds", {"prompt_embeds": "AAAA"}),
        ("return_hidden_states", {"return_hidden_states": True, "suffix": "b"}),
        ("data_parallel_rank", {"data_parallel_rank": 1}),
    ],
)
def test_a_bad_field_is_refused_by_name(server, param, fields):
    response = server.post(COMPLETIONS, **{"prompt": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_each_choice_has_its_own_params(model):
    keywords = {"custom_logit_processor": "calls", "custom_params": {"calls": 9}, "max_tokens": 3, "n": 2}
    assert [choice.token_ids for choice in model.complete([5], **keywords).result().choices] == [[10, 11, 12]] * 2
