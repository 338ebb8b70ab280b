"""The date in a template, for single requests, sessions and stored responses."""

import time
from datetime import datetime

import pytest
from msgspec.structs import replace

import stoker
from stoker.generation.input.chat_format import ChatFormat
from stoker.generation.request.chat import check_chat
from stoker.models.tokenizers.tokenizer import ControlTokens
from stoker.sessions.records import tokens_of
from stoker.tasks.turns.store import open_store
from stoker.text.template import ChatTemplate
from tests.servers import serving_here, user

MESSAGES = "|{% for one in messages %}{{ one.content }}{% endfor %}"
CLOCK = "{{ strftime_now('%Y-%m-%d %H:%M') }}" + MESSAGES
VARIABLE = "{{ date_string | default('no date') }}" + MESSAGES
BOTH = "{{ date_string if date_string is defined else strftime_now('%d/%m') }}" + MESSAGES
DAY = 24 * 3600


def shown(unix_seconds):
    return datetime.fromtimestamp(unix_seconds).strftime("%Y-%m-%d %H:%M")


@pytest.fixture
def clock(monkeypatch):
    """The only item is the time. It stays in the past, or these sessions would head other tests' lists."""
    now = [time.time() - 5 * DAY]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


@pytest.fixture(scope="module")
def model(tiny):
    (tiny / "chat_template.jinja").write_text(CLOCK)
    with stoker.load(tiny, threads=1) as model:
        yield model


def printed(source, default=None, given=None):
    chat_format = ChatFormat(ChatTemplate(source, {}, ControlTokens(())), default)
    return chat_format.prepare(check_chat(user("Hi"), chat_template_kwargs=given))[0].partition("|")[0]


def stored_date(model, session_id):
    return model.detokenize(tokens_of(open_store().path(session_id))).partition("|")[0]


def next_date(model, session, **keywords):
    session.chat(user("Hi"), max_tokens=1, ignore_eos=True, **keywords).result()
    return stored_date(model, session.id)


def test_a_request_overrides_the_default_and_that_overrides_the_clock(clock):
    default = {"fixed_date": "2020-02-29"}
    assert printed(CLOCK) == printed(CLOCK, given={"fixed_date": None}) == shown(clock[0])
    assert printed(CLOCK, default) == "2020-02-29 00:00"
    assert printed(CLOCK, default, {"fixed_date": "1999-12-31T23:59+09:00"}) == "1999-12-31 23:59"


def test_only_a_template_without_a_clock_gets_date_string():
    fixed = {"fixed_date": "2020-02-29"}
    assert (printed(VARIABLE), printed(VARIABLE, fixed), printed(BOTH, fixed)) == ("no date", "29 Feb 2020", "29/02")
    assert printed(VARIABLE, fixed, {"date_string": "mine"}) == printed(BOTH, fixed, {"date_string": "mine"}) == "mine"


@pytest.mark.parametrize("place", ["default", "given"])
@pytest.mark.parametrize("value", ["today", "2021-02-29", "", 20200229, ["2020-02-29"]])
def test_what_is_not_a_date_is_refused(place, value):
    with pytest.raises(stoker.RequestError, match="fixed_date") as caught:
        printed(CLOCK, **{place: {"fixed_date": value}})
    assert caught.value.param == "chat_template_kwargs"


def test_a_session_keeps_its_first_date_in_forks_and_after_a_restart(model, tiny, clock):
    session = model.session()
    first = next_date(model, session)
    clock[0] += DAY
    session.resume(max_tokens=1).result()
    assert next_date(model, session) == next_date(model, session.fork()) == first == shown(clock[0] - DAY)
    assert next_date(model, model.session()) == shown(clock[0])
    with stoker.load(tiny, threads=1, chat_template_kwargs={"fixed_date": "2020-02-29"}) as other:
        assert next_date(other, other.session(session.id)) == first
        assert next_date(other, other.session()) == "2020-02-29 00:00"


def test_a_turn_can_move_its_session_to_another_date(model):
    session, moved = model.session(), {"chat_template_kwargs": {"fixed_date": "2020-02-29"}}
    next_date(model, session)
    assert next_date(model, session, **moved) == next_date(model, session) == "2020-02-29 00:00"
    assert session.export()["turns"][-1]["chat"]["date"] == "2020-02-29T00:00:00"


def test_a_session_that_was_stored_without_a_date_gets_that_of_its_first_turn(model, clock):
    session, old = model.session(), model.session()
    first = next_date(model, session)
    (turn,) = open_store().path(session.id)
    del turn.content.chat["date"]
    open_store().append(old.id, replace(turn, rid="turn_" + "0" * 32))
    clock[0] += DAY
    assert next_date(model, old) == first


def test_a_chain_of_responses_keeps_its_first_date(model, clock):
    previous, first = None, shown(clock[0])
    with serving_here(model._pipeline) as clients:
        for _ in range(3):
            reply = clients.post("/v1/responses", input="Hi", max_output_tokens=1, previous_response_id=previous)
            previous = reply.json()["id"]
            assert stored_date(model, previous) == first
            clock[0] += DAY
