"""Embeddings and reranking with real models, through the library and each route."""

import asyncio
import json
from functools import partial

import numpy as np
import ollama
import openai
import pytest

import stoker
from stoker import checks
from stoker.api import pooling as routes
from stoker.engine_client.supervisor import Supervisor
from stoker.tasks import pooling as vectors
from tests.runtimes.native.families.encoder_oracle import EMBEDDERS, PASSAGES, POOLED, QUERY, RERANKER
from tests.runtimes.native.families.pooling import TEXTS, write_pooler
from tests.runtimes.native.families.tiny import VOCAB
from tests.servers import CHAT, COMPLETIONS, MESSAGES, serving_here, user, wait_until

LONG = "word " * 600


def expected(name):
    return np.load(POOLED)[name.replace("/", "--")].astype(np.float32)


@pytest.fixture(scope="module")
def embedder():
    with stoker.load(EMBEDDERS[0]) as model, serving_here(model._pipeline) as model.server:
        yield model


@pytest.fixture(scope="module")
def reranker():
    with stoker.load(RERANKER) as model, serving_here(model._pipeline) as model.server:
        yield model


def test_vectors_are_those_of_sentence_transformers_with_the_same_bits_in_any_batch(embedder):
    found = embedder.embed(PASSAGES).vectors
    assert (found * expected(EMBEDDERS[0])).sum(axis=1).min() > 0.998
    assert np.array_equal(found, [embedder.embed(text).vectors[0] for text in PASSAGES])
    assert np.array_equal(found, embedder.embed(PASSAGES * 9).vectors[-len(PASSAGES) :])


def test_the_library_takes_any_number_of_texts(embedder, reranker, monkeypatch):
    assert (embedder.embed([]).vectors.shape, reranker.rerank(QUERY, [])) == ((0, 384), [])
    texts = [f"text {number}" for number in range(7)]
    whole, ranked = embedder.embed(texts), reranker.rerank("3", texts)
    monkeypatch.setattr(checks, "MAX_COUNTED_LENGTH", 10)
    monkeypatch.setattr(routes, "MAX_COUNTED_LENGTH", 10)
    monkeypatch.setattr(vectors, "MAX_INPUTS", 3)
    monkeypatch.setattr(vectors, "_TOKENIZER_BATCH", 2)
    parted = embedder.embed(texts)
    assert (parted.vectors.tolist(), parted.usage) == (whole.vectors.tolist(), whole.usage)
    assert reranker.rerank("3", texts) == ranked
    assert embedder.server.post("/v1/embeddings", input=texts).json()["error"]["code"] == "request_too_large"


def test_the_async_methods_give_the_same_and_leave_the_loop_free(embedder, reranker):
    async def with_ticks(work):
        task, ticks = asyncio.ensure_future(work), 0
        while not task.done():
            await asyncio.sleep(0.001)
            ticks += 1
        return task.result(), ticks

    found, ticks = asyncio.run(with_ticks(embedder.aembed([LONG, "a"], truncate=True)))
    blocking = embedder.embed([LONG, "a"], truncate=True)
    assert ticks > 1
    assert np.array_equal(found.vectors, blocking.vectors)
    assert (found.usage, found.warnings) == (blocking.usage, blocking.warnings)
    assert repr(found) == "Embeddings(shape=(2, 384), prompt_tokens=259, warnings=['truncated_input'])"
    assert asyncio.run(reranker.arerank("a", ["b", "a"])) == reranker.rerank("a", ["b", "a"])
    with pytest.raises(stoker.RequestError, match=r"texts\[0\]"):
        asyncio.run(embedder.aembed(LONG))


def test_cancelling_aembed_stops_its_work(embedder):
    def in_flight():
        return sum(embedder._pipeline.engine.loads.values())

    async def cancel():
        task = asyncio.ensure_future(embedder.aembed(["word " * 200] * 2000))
        while not in_flight():
            await asyncio.sleep(0.001)
        task.cancel()

    asyncio.run(cancel())
    wait_until(lambda: not in_flight(), 10)


def test_a_huge_text_is_truncated_or_refused_after_its_start(embedder):
    huge = LONG * 100 + "1" * (2 << 20)  # Its end could not be tokenized.
    assert np.array_equal(*embedder.embed([huge, LONG], truncate=True).vectors)
    assert "more than 4096 tokens" in embedder.server.post("/v1/embeddings", input=huge).text


def test_only_a_request_over_http_has_a_limit_on_its_tokens(embedder, monkeypatch):
    monkeypatch.setattr(vectors, "MAX_PROMPT_TOKENS", 7)
    assert len(embedder.embed(["a"] * 3).vectors) == 3
    assert "input is over the limit of 7 tokens" in embedder.server.post("/v1/embeddings", input=["a"] * 3).text


def test_the_library_sends_its_priority_to_the_engine(embedder, reranker, monkeypatch):
    priorities, submit = [], Supervisor.submit

    def record(self, requests, receiver):
        priorities.append(requests[0].priority)
        submit(self, requests, receiver)

    monkeypatch.setattr(Supervisor, "submit", record)
    for call in (partial(embedder.embed, "a"), partial(reranker.rerank, "a", ["b"])):
        call()
        call(priority="background")
        with pytest.raises(stoker.RequestError, match="priority must be one of"):
            call(priority="urgent")
    assert priorities == ["agent", "background"] * 2


@pytest.mark.parametrize("ends", [True, False])
def test_a_decoder_pools_the_last_token_which_its_tokenizer_may_add(tmp_path, ends):
    *ids, last = TEXTS[1]
    single = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "end", "type_id": 0}}]
    special = {"end": {"id": "end", "ids": [last], "tokens": [f"w{last}"]}}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    framing = {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}
    words = {"a": 0} | {f"w{token}": token for token in range(1, VOCAB)}
    word_piece = {"unk_token": "w1", "continuing_subword_prefix": "##", "max_input_chars_per_word": 9, "vocab": words}
    spec = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": {"type": "WordPiece", **word_piece}}
    file = write_pooler("qwen3_last", tmp_path) / "tokenizer.json"
    file.write_text(json.dumps(spec | {"post_processor": framing if ends else None}))
    with stoker.load(tmp_path, weights="bf16", threads=1) as model:
        text = " ".join(f"w{token}" for token in (ids if ends else TEXTS[1]))
        np.testing.assert_allclose(model.embed(text).vectors[0], expected("qwen3_last")[1], atol=0.002)
        if not ends:
            with pytest.raises(stoker.RequestError, match=r"texts\[1\]: it is empty"):
                model.embed([text, ""])


def test_every_route_gives_the_library_s_vectors(embedder):
    whole, server = embedder.embed(PASSAGES), embedder.server
    for form in ({}, {"encoding_format": "float"}):  # the SDK's default is base64
        reply = server.client.embeddings.create(model="any", input=PASSAGES, **form)
        assert [one.embedding for one in reply.data] == whole.vectors.tolist()
        assert reply.usage.prompt_tokens == whole.usage.prompt_tokens > 200
    assert server.ollama.embed("any", PASSAGES).embeddings == whole.vectors.tolist()
    assert server.ollama.embeddings("any", PASSAGES[0]).embedding == whole.vectors[0].tolist()
    assert server.ollama.embed("any", "").embeddings == []


def test_fewer_dimensions_are_the_first_ones_at_unit_length(embedder):
    first = embedder.embed(PASSAGES[0]).vectors[0, :50]
    (cut,) = embedder.server.client.embeddings.create(model="any", input=PASSAGES[0], dimensions=50).data
    np.testing.assert_allclose(cut.embedding, first / np.linalg.norm(first), atol=1e-6)


def test_a_long_text_is_refused_unless_truncation_is_allowed(embedder):
    with pytest.raises(openai.BadRequestError, match=r"256 tokens. However, input\[1\] has 602"):
        embedder.server.client.embeddings.create(model="any", input=["a", LONG])
    with pytest.raises(ollama.ResponseError, match="truncate"):
        embedder.server.ollama.embed("any", LONG, truncate=False)
    cut = embedder.server.post("/api/embed", input=["a", LONG]).json()
    assert (cut["prompt_eval_count"], cut["embeddings"][1:]) == (259, embedder.embed("word " * 254).vectors.tolist())
    (warning,) = cut["stoker"]["warnings"]
    assert (warning["code"], warning["message"][:8]) == ("truncated_input", "input[1]")
    assert embedder.server.post("/api/embeddings", prompt=LONG).json()["stoker"]["warnings"][0]["param"] == "prompt"
    assert [one.code for one in embedder.embed(LONG, truncate=True).warnings] == ["truncated_input"]
    assert "stoker" not in embedder.server.post("/api/embed", input="a").json()


def test_the_reranker_s_order_and_scores_are_the_reference_s(reranker):
    logits, ranked = expected(RERANKER), reranker.rerank(QUERY, PASSAGES)
    assert [one.position for one in ranked] == np.argsort(-logits).tolist()
    np.testing.assert_allclose([np.log(s / (1 - s)) for _, s in ranked], -np.sort(-logits), atol=0.1)
    documents = [{"text": PASSAGES[0]}, *PASSAGES[1:]]
    results = reranker.server.post("/v1/rerank", query=QUERY, documents=documents, top_n=2).json()["results"]
    assert results == [{"index": i, "relevance_score": s, "document": {"text": PASSAGES[i]}} for i, s in ranked[:2]]


def test_an_empty_document_is_refused_only_if_no_special_token_follows_it(reranker, monkeypatch):
    assert len(reranker.rerank("word", ["text", ""])) == 2
    tokenizer = reranker._pipeline.input_processor.tokenizer
    (before, between, _after), offset = tokenizer.special_ids_around(2)
    monkeypatch.setattr(tokenizer, "special_ids_around", lambda _count: ((before, between, []), offset))
    error = reranker.server.post("/v1/rerank", query="word", documents=["text", ""]).json()["error"]
    assert (error["param"], error["code"]) == ("documents", "invalid_value")
    assert "documents[1] is empty" in error["message"]


def test_the_longer_of_a_pair_is_truncated(reranker):
    with pytest.raises(stoker.RequestError, match=r"documents\[0\] has 604 tokens"):
        reranker.rerank("word", [LONG])
    for query, document, kept in [(1, 600, (1, 508)), (600, 1, (508, 1)), (600, 600, (254, 255))]:
        cut = reranker.rerank("word " * query, ["text " * document], truncate=True)
        assert cut == reranker.rerank("word " * kept[0], ["text " * kept[1]])


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": user("Hi")}),
        (COMPLETIONS, {"prompt": "Hi"}),
        (MESSAGES, {"messages": user("Hi"), "max_tokens": 5}),
        ("/v1/responses", {"input": "Hi"}),
        ("/api/generate", {"prompt": "Hi"}),
        ("/v1/rerank", {"query": "Hi", "documents": ["Hi"]}),
    ],
)
def test_an_embedding_model_refuses_other_tasks_by_its_kind(embedder, path, fields):
    for name in (embedder.name, "any"):
        response = embedder.server.post(path, model=name, **fields)
        assert (response.status_code, "is an embedding model" in response.text) == (400, True)


def test_a_chat_model_does_not_embed(server):
    response = server.post("/v1/embeddings", input="Hi")
    assert (response.status_code, "needs an embedding model" in response.text) == (400, True)


@pytest.mark.parametrize(
    "fields",
    [{"input": []}, {"input": [[1, 2]]}, {"input": ["a"] * 2049}, {"dimensions": 385}, {"encoding_format": "int8"}],
)
def test_a_bad_field_is_refused_by_name(embedder, fields):
    response = embedder.server.post("/v1/embeddings", **{"input": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)
