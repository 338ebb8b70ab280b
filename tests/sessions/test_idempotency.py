import pytest

from stoker.errors import RequestError
from stoker.sessions.records import SavedReply
from tests.sessions.files import execute, flip, on_disk
from tests.sessions.turns import ids, open_in, respond, say, start, texts

REPLY = SavedReply(200, [("content-type", "application/json")], b"saved words")


def refusal(call, *arguments):
    with pytest.raises(RequestError) as raised:
        call(*arguments)
    return raised.value


def test_a_key_returns_its_first_reply_to_its_owner_and_request(folder):
    keyed = open_in(folder, "ada", "key")
    assert keyed.saved_reply() is None
    keyed.save_reply(REPLY)
    keyed.save_reply(REPLY._replace(body=b"another"))
    assert keyed.saved_reply() == REPLY
    assert open_in(folder, "bob", "key").saved_reply() is None
    other = open_in(folder, "ada", "key", "another request")
    other.create()
    for error in (refusal(other.saved_reply), refusal(other.save_reply, REPLY)):
        assert (error.code, error.param) == ("idempotency_key_reused", "Idempotency-Key")


@pytest.mark.parametrize("kind", ["session", "fork", "turn", "response"])
def test_a_key_writes_once_and_its_reply_goes_with_what_it_wrote(store, folder, kind):
    session = start(store, "first")
    write = {
        "session": lambda keyed: keyed.create().id,
        "fork": lambda keyed: keyed.fork(session).id,
        "turn": lambda keyed: say(keyed, session, "second"),
        "response": lambda keyed: respond(keyed, "second"),
    }[kind]
    keyed, rival = open_in(folder, key="key"), open_in(folder, key="key")
    before = store.recent()
    written = write(keyed)
    assert (store.recent(), rival.saved_reply()) == (before, None)  # A crash here would leave nothing.
    write(rival)
    keyed.save_reply(REPLY)
    after = store.recent()
    error = refusal(rival.save_reply, REPLY._replace(body=b"another"))
    assert (error.code, written in str(error)) == ("conflict", True)
    assert store.recent() == after != before
    assert rival.saved_reply() == REPLY

    store.delete(session if kind == "turn" else written)
    assert REPLY.body not in on_disk(folder)
    assert refusal(rival.saved_reply).code == "conflict"


def test_a_failed_write_leaves_the_key_free(store, folder):
    session, keyed = start(store, "first"), open_in(folder, key="key")
    assert refusal(keyed.fork, session, "absent").code == "not_found"
    assert keyed.saved_reply() is None
    fork = keyed.fork(session).id
    keyed.save_reply(REPLY)
    assert fork in ids(store)


def test_a_replaced_turn_loses_its_reply(store, folder):
    session, keyed = store.create().id, open_in(folder, key="key")
    first = say(store, session, "first")
    say(keyed, session, "second")
    keyed.save_reply(REPLY)
    say(store, session, "instead", rid=first, replace=True)
    assert REPLY.body not in on_disk(folder)
    assert texts(store.path(session)) == ["first", "instead"]


def test_a_key_expires_after_a_day(store, folder):
    keyed = open_in(folder, key="key")
    keyed.create()
    keyed.save_reply(REPLY)
    execute(folder, "UPDATE idempotency_keys SET created = created - 86300")
    assert keyed.saved_reply() == REPLY
    execute(folder, "UPDATE idempotency_keys SET created = created - 101")
    assert keyed.saved_reply() is None
    store.prepare()
    assert REPLY.body not in on_disk(folder)
    session = keyed.create().id
    keyed.save_reply(REPLY)
    assert session in ids(store)


def test_a_damaged_reply_is_not_sent(folder):
    keyed = open_in(folder, key="key")
    keyed.create()
    keyed.save_reply(REPLY)
    flip(folder, REPLY.body)
    assert refusal(keyed.saved_reply).code == "conflict"


def test_a_damaged_reply_that_guards_no_write_is_replaced(folder):
    keyed = open_in(folder, key="key")
    keyed.save_reply(REPLY)
    flip(folder, REPLY.body)
    assert keyed.saved_reply() is None
    keyed.save_reply(REPLY)
    assert keyed.saved_reply() == REPLY
