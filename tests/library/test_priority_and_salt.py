"""The library's `priority` and `cache_salt`, and its infill."""

import pytest

import stoker
from tests.fim_models import ids_of, write_fim_model

GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
TEXT = "x = 1\n" * 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_fim_model(tmp_path_factory.mktemp("fim") / "model", "qwen")


@pytest.fixture(scope="module")
def model(folder):
    with stoker.load(folder) as model:
        yield model


def test_infill_lays_out_the_markers_and_keeps_results_by_salt(model, folder):
    replies = [model.infill(TEXT, "y", cache_salt=salt, **GREEDY).result() for salt in "aab"]
    ids = ids_of(folder, "<|fim_prefix|>", TEXT, "<|fim_suffix|>", "y", "<|fim_middle|>")
    assert [reply.token_ids for reply in replies] == [model.complete(ids, **GREEDY).result().token_ids] * 3
    assert [reply.fim.cached for reply in replies] == [False, True, False]
    assert model.infill("a", "b", choice=["owl"], priority="background").result().text == "owl"


def test_deleting_forgets_each_salts_kv_blocks_but_those_that_a_fork_uses(model):
    def cached(salt):
        return model.complete(TEXT + "?", cache_salt=salt, **GREEDY).result().usage.cached_tokens >= 64

    session = model.session()
    session.complete(TEXT, cache_salt="first", **GREEDY).result()
    fork = session.fork()
    for salt in ("second", "third", "first"):
        session.complete("z", cache_salt=salt, **GREEDY).result()
    session.delete()
    assert [cached(salt) for salt in ("first", "second", "third")] == [True, False, False]
    fork.delete()


@pytest.mark.parametrize("keywords", [{"priority": "urgent"}, {"priority": 1}, {"cache_salt": 1}])
def test_a_bad_priority_or_salt_is_refused_by_name(model, keywords):
    with pytest.raises(stoker.RequestError) as caught:
        model.complete("a", **keywords)
    assert [caught.value.param] == list(keywords)
