import enum
import json
import math
from typing import Literal

import pytest

import stoker
from tests.score_oracle import CONTINUED, EXPECTED, LABELS, QUESTION

ORACLE = json.loads(EXPECTED.read_text())
MESSAGES = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module")
def model(small_model_path):
    with stoker.load(small_model_path, weights="bf16", kv_bits=16, context=256, disk_cache=0) as model:
        yield model


def assert_matches(scores, expected):
    assert [one.token_ids for one in scores] == [one["token_ids"] for one in expected]
    assert [one.logprob for one in scores] == pytest.approx([one["logprob"] for one in expected], abs=0.05)


@pytest.mark.parametrize("name", CONTINUED)
def test_the_scores_of_a_text_are_those_of_transformers(model, name):
    context, continuations, _ = CONTINUED[name]
    assert_matches(model.score(context, continuations), ORACLE[name])


def test_the_scores_of_replies_are_those_of_transformers(model):
    assert_matches(model.score(MESSAGES, LABELS), ORACLE["replies"])


def test_a_label_counts_only_as_a_whole_reply(model):
    found = model.classify(QUESTION, LABELS)
    weights = [math.exp(one["logprob"]) for one in ORACLE["labels"]]
    assert list(found) == LABELS
    assert list(found.values()) == pytest.approx([weight / sum(weights) for weight in weights], rel=0.05)
    assert found["Paris."] > found["Paris"]


def test_labels_may_be_an_enum_a_literal_or_any_iterable(model):
    expected, answer = model.classify(QUESTION, ["yes", "no"]), enum.Enum("Answer", {"YES": "yes", "NO": "no"})
    for labels in (answer, Literal["yes", "no"], expected.keys(), iter(expected)):
        assert list(model.map([QUESTION] * 2, labels=labels)) == [expected] * 2


def test_a_continued_message_is_part_of_the_context(model):
    begun = [*MESSAGES, {"role": "assistant", "content": "It is"}]
    rendered = model.render(begun, continue_final_message=True)
    assert model.score(begun, [" Paris"], continue_final_message=True) == model.score(rendered, [" Paris"])


def test_a_continuation_of_messages_cannot_hold_a_control_token(model):
    (end,) = model.tokenize("<|im_end|>")
    assert model.score("Hi", ["<|im_end|>"])[0].token_ids == [end]
    assert end not in model.score(MESSAGES, ["<|im_end|>"])[0].token_ids


def test_map_classifies_with_the_same_bits_and_goes_on_after_a_bad_item(model):
    instruction = "Say whether the number below is odd or even. Answer with one word, and nothing else. " * 2
    chats = [instruction + str(7**power) for power in range(12)]
    *found, bad = model.map([*chats, "word " * 300], labels=["odd", "even"], cache_salt="together")
    assert found == [model.classify(chat, ["odd", "even"], cache_salt=chat) for chat in chats]
    assert (bad.index, bad.error.code) == (12, "context_length_exceeded")


def test_dropping_old_turns_leaves_room_for_the_labels(model):
    turns = [{"role": role, "content": "word " * 20} for role in ["user", "assistant"] * 10]
    assert sum(model.classify([*turns, *MESSAGES], LABELS, truncation="auto").values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("call", "param"),
    [
        (lambda model: model.score("a", "text"), "continuations"),
        (lambda model: model.score("a", []), "continuations"),
        (lambda model: model.score("a", ["b", ""]), "continuations"),
        (lambda model: model.score("a", [" b" * 256]), "continuations"),
        (lambda model: model.score("a " * 100_000, ["b"]), "context"),
        (lambda model: model.score("a", ["b"], thinking=False), "thinking"),
        (lambda model: model.classify("a", ["b", "c", "b"]), "labels"),
        (lambda model: model.classify("a", [1, 2]), "labels"),
        (lambda model: model.classify("a", "bc"), "labels"),
        (lambda model: model.classify("a", {"b": "a description"}), "labels"),
        (lambda model: model.classify("a", ["b"], temperature=0), "temperature"),
        (lambda model: model.map([], labels=["b"], max_tokens=1), "max_tokens"),
    ],
)
def test_a_bad_argument_is_named(model, call, param):
    with pytest.raises(stoker.RequestError) as caught:
        call(model)
    assert caught.value.param == param


@pytest.mark.parametrize(("opening", "ending", "space"), [("<think>\n", "</think>", ""), ("Says:", "Says:", " ")])
def test_scoring_begins_where_the_content_of_a_reply_would(small_model_path, tmp_path, opening, ending, space):
    turns = "{% for one in messages %}<|im_start|>{{ one.role }}\n{{ one.content }}<|im_end|>\n{% endfor %}"
    (template := tmp_path / "chat.jinja").write_text(f"{turns}<|im_start|>assistant\n{opening}")
    with stoker.load(small_model_path, chat_template=template, context=256) as model:
        prompt = model.render(MESSAGES, thinking=False)
        assert prompt.rstrip().endswith(ending)
        assert model.score(MESSAGES, LABELS) == model.score(prompt + space, LABELS)
