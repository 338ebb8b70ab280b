import itertools
import pickle
import sys

import pytest

import stoker
from stoker import progress
from stoker.tasks import window
from stoker.tasks.window import Job, in_order
from tests.servers import wait_until

SHORT = {"max_tokens": 3, "seed": 1, "ignore_eos": True}
ENDLESS = {"max_tokens": 60000, "ignore_eos": True}


def in_flight(model):
    return sum(model._pipeline.engine.loads.values())


def test_replies_are_those_of_chat_and_in_order(tiny_model):
    chats = [str(number) * (30 - number) for number in range(30)] + [[{"role": "system", "content": "a"}]]
    expected = [tiny_model.chat(one, **SHORT).result().token_ids for one in chats]
    assert len(set(map(tuple, expected))) > 1
    assert [reply.token_ids for reply in tiny_model.map(iter(chats), **SHORT)] == expected
    assert list(tiny_model.map([])) == []


def test_a_shared_prefix_is_prefilled_once(tiny_model):
    replies = list(tiny_model.map((f"{'shared text ' * 100}{number}" for number in range(20)), **SHORT))
    computed = [reply.usage.prompt_tokens - reply.usage.cached_tokens for reply in replies]
    assert sum(computed) < replies[0].usage.prompt_tokens + 20 * 40


def test_a_bad_item_gives_its_own_error_which_cannot_pass_for_a_reply(tiny_model, caplog):
    first, bad, last = tiny_model.map(["a", float("nan"), "c"], **SHORT)
    assert [type(one) for one in (first, bad, last)] == [stoker.Reply, stoker.ItemError, stoker.Reply]
    assert (bad.index, bad.error.param, pickle.loads(pickle.dumps(bad)).index) == (1, "messages", 1)  # noqa: S301
    for use in (lambda: bad.text, lambda: bad.parsed, lambda: bad["label"], lambda: max(bad), lambda: bad.items()):
        with pytest.raises(stoker.ItemError, match="Item 1 failed: Invalid messages"):
            use()
    assert "1 item(s); the first was item 1" in caplog.text


def test_a_reply_that_does_not_parse_is_its_items_error(tiny_model):
    (cut,) = tiny_model.map(["a"], json_schema=tuple[bool, bool], max_tokens=1)
    assert (type(cut.error), cut.item) == (stoker.ParseError, "a")


@pytest.mark.parametrize(
    "keywords",
    [
        {"temprature": 0},
        {"top_p": 2},
        {"logit_bias": {10**6: 1}},
        {"json_schema": {"type": "owl"}},
        {"regex": "("},
        {"custom_logit_processor": "missing"},
    ],
)
def test_a_bad_keyword_fails_at_the_call(tiny_model, keywords):
    with pytest.raises(stoker.RequestError) as caught:
        tiny_model.map(itertools.repeat("a"), **keywords)
    assert [caught.value.param] == list(keywords)


@pytest.mark.parametrize("chats", ["text", {"role": "user", "content": "a"}, None])
def test_one_chat_is_not_taken_for_many(tiny_model, chats):
    with pytest.raises(stoker.RequestError, match="Invalid chats"):
        tiny_model.map(chats)


def test_a_table_is_not_taken_for_the_names_of_its_columns(tiny_model):
    class DataFrame:
        columns = ("id", "text")

        def __iter__(self):
            return iter(self.columns)

    with pytest.raises(stoker.RequestError, match="pass one of its columns"):
        tiny_model.map(DataFrame())


@pytest.mark.parametrize(
    ("messages", "said"),
    [(float("nan"), "a text or a list of messages, got float"), ({"text": "a"}, "got dict"), (["a", "b"], "use map")],
)
def test_what_is_not_a_chat_is_told_what_one_is(tiny_model, messages, said):
    with pytest.raises(stoker.RequestError, match=said):
        tiny_model.chat(messages)


def test_an_endless_iterable_is_read_only_as_needed(tiny_model):
    numbers = itertools.count()
    assert len(list(itertools.islice(tiny_model.map(map(str, numbers), **SHORT), 20))) == 20
    assert next(numbers) < 60


def test_leaving_the_loop_cancels_the_work(tiny_model):
    def interrupted():
        yield from "abc"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(tiny_model.map(interrupted(), **ENDLESS))

    started = []

    def submit(number):
        started.append(tiny_model.complete("a", **(ENDLESS if number else SHORT)))
        return Job(started[-1], started[-1].result)

    for _ in in_order(itertools.count(), submit, 4):
        break
    assert {one.result().finish_reason for one in started[1:]} == {"aborted"}
    wait_until(lambda: not in_flight(tiny_model), 10)


def test_a_slow_first_item_lets_others_run_up_to_a_bound(tiny_model, monkeypatch):
    monkeypatch.setattr(window, "MAX_HELD", 40)
    slow, read = tiny_model.complete("a", **ENDLESS), []

    def submit(number):
        read.append(number)
        completion = tiny_model.complete("b", **SHORT) if number else slow
        return Job(completion, completion.result)

    def on_wait(finished):
        if finished == 39:
            assert len(read) == 40
            slow.cancel()

    results = list(in_order(range(50), submit, 4, on_wait))
    assert [number for number, _ in results] == list(range(50))
    assert [reply.finish_reason for _, reply in results] == ["aborted"] + ["length"] * 49


def test_an_error_of_the_iterable_follows_the_earlier_replies(tiny_model):
    replies = []
    with pytest.raises(ZeroDivisionError):
        replies.extend(tiny_model.map((str(1 / number) for number in (2, 1, 0, 3)), **SHORT))
    assert len(replies) == 2


def test_a_full_queue_only_slows_it_and_a_closed_model_ends_it(tiny, template):
    with stoker.load(tiny, chat_template=template, max_running=1, max_queue=0, threads=1) as model:
        assert {type(one) for one in model.map(["a"] * 8, **SHORT)} == {stoker.Reply}
        assert {type(one) for one in model.map(["a"] * 3, labels=["b", "c"])} == {dict}
        replies = model.map(itertools.repeat("a"), **SHORT)
        next(replies)
    with pytest.raises(stoker.EngineError, match="closed"):
        list(replies)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_shown_only_on_a_terminal(tiny_model, capsys, monkeypatch, terminal):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    list(tiny_model.map(["a", "b"], max_tokens=200, ignore_eos=True))
    shown = capsys.readouterr().err
    assert ("0 of 2 done" in shown and shown.endswith("\r\x1b[K")) if terminal else shown == ""


def test_complete_takes_more_prompts_than_a_request_over_http(tiny):
    prompts, keywords = [str(number) for number in range(7)], {"n": 3, **SHORT}
    with stoker.load(tiny, max_running=16, max_queue=400, threads=1) as model:  # The second part must wait.
        few, many = (model.complete(prompts * count, **keywords).result() for count in (1, 50))
    assert many.choices == few.choices * 50
    assert many.usage.completion_tokens == 1050 * 3


def test_a_long_list_of_prompts_streams_at_once_and_can_be_cancelled(tiny_model):
    with tiny_model.complete(["a"] * 1100, **ENDLESS) as completion:
        next(completion)
        assert in_flight(tiny_model) == 512
    assert [choice.finish_reason for choice in completion.result().choices] == ["aborted"] * 1100
