"""Replies report their seed and fingerprint, and the seed repeats them."""

import json

import pytest

from stoker.engine_client.supervisor import Supervisor
from stoker.generation.pipeline import Pipeline
from stoker.library.model import Model
from stoker.models.hub.locate import locate
from stoker.options import EngineOptions
from tests.api.test_warnings import ROUTES, body
from tests.servers import serving_here, user

RANDOM = {"temperature": 1, "max_tokens": 12}


@pytest.fixture(scope="module")
def pipeline(tiny):
    (template := tiny / "chat.jinja").write_text("{% for one in messages %}{{ one.content }}{% endfor %}")
    pipeline = Pipeline(Supervisor(locate(tiny), EngineOptions(threads=1, kv_memory=8 << 20)), template)
    yield pipeline
    pipeline.close()


@pytest.fixture(scope="module")
def clients(pipeline):
    with serving_here(pipeline) as clients:
        yield clients


def ending(response):
    """Returns the reply, or the event of a stream that has the `stoker` object. It reads numbers as JavaScript does."""
    (line,) = (line for line in response.text.splitlines() if '"stoker":{' in line)
    event = json.loads(line.removeprefix("data: "), parse_int=lambda digits: int(float(digits)))
    return event if "stoker" in event else event["response"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_every_dialect_reports_the_seed_that_the_engine_got(clients, pipeline, monkeypatch, path, stream):
    seeds, submit = [], pipeline.engine.submit
    monkeypatch.setattr(pipeline.engine, "submit", lambda sent, to: (seeds.append(sent[0].seed), submit(sent, to)))
    fields = body(path) | {"stream": stream}
    first = ending(clients.post(path, **fields))
    assert first["system_fingerprint"] == pipeline.engine_info.fingerprint != ""
    seed = {"seed": first["stoker"]["seed"]}
    again = ending(
        clients.post(path, **fields | ({"options": fields["options"] | seed} if "options" in fields else seed))
    )
    clients.post(path, **fields)
    assert again["stoker"]["seed"] == seed["seed"] == seeds[0] == seeds[1] != seeds[2]


def test_the_sdks_show_the_fingerprint(clients, pipeline):
    expected = pipeline.engine_info.fingerprint
    assert {chunk.system_fingerprint for chunk in clients.chat(user("Hi"), stream=True, **RANDOM)} == {expected}
    assert clients.chat(user("Hi"), **RANDOM).system_fingerprint == expected
    assert (
        clients.anthropic.messages.create(model="any", messages=user("Hi"), max_tokens=1).system_fingerprint == expected
    )
    stored = clients.client.responses.create(model="any", input="Hi", max_output_tokens=1)
    assert clients.client.responses.retrieve(stored.id).system_fingerprint == expected


@pytest.mark.parametrize("given", [0, -1, 2**64 - 1, 2**70 + 5, -(2**70)])
def test_the_seed_repeats_every_choice_of_every_prompt(pipeline, given):
    model, fields = Model(pipeline), {"n": 3, "logprobs": True, **RANDOM}
    first = model.complete(["a", "b"], seed=given, **fields).result()
    assert len({tuple(choice.token_ids) for choice in first.choices[:3]}) == 3
    assert model.complete(["a", "b"], seed=first.seed, **fields).result().choices == first.choices
    assert model.complete("b", seed=first.seed + 2, **fields | {"n": 1}).result().choices == first.choices[-1:]
    assert first.seed == given or given not in (0, -1)
    computed, cached = (model.infill("a", "b", seed=given, **RANDOM).result() for _ in "12")
    assert (cached.fim.cached, cached.seed, cached.system_fingerprint) == (
        True,
        first.seed,
        computed.system_fingerprint,
    )


def test_prompts_without_a_seed_draw_their_own(pipeline):
    model = Model(pipeline)
    several = model.complete(["a"] * 3, ignore_eos=True, **RANDOM).result()
    assert len({tuple(choice.token_ids) for choice in several.choices}) == 3
    assert several.seed is None
    one = model.complete("a", n=3, **RANDOM).result()
    assert model.complete("a", n=3, seed=one.seed, **RANDOM).result().choices == one.choices


def test_a_session_reports_its_stored_seed_also_when_it_resumes(pipeline):
    session = Model(pipeline).session()
    first = session.chat(user("Hi"), ignore_eos=True, **RANDOM).result()
    assert session.resume(max_tokens=1).result().seed == first.seed == session.export()["turns"][0]["sampling"]["seed"]
    assert first.seed < 2**53
