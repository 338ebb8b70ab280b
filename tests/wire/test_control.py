"""CONTROL, as a frontend sees it."""

import time

import pytest
from msgspec.structs import replace

from stoker.engine.kv_cache.disk import DiskCache
from stoker.wire import Abort, control
from tests.engine.fake_runtime import fake_engine, prompt
from tests.wire.frontend import Frontend, message


@pytest.fixture
def frontend():
    return Frontend(fake_engine(disk=DiskCache("c" * 32, 1 << 20)))


def long_request(rid):
    return message(rid, prompt(1, 21), ignore_eos=True)


def finish_reasons(parts):
    return [(part.rid, part.finish_reason) if hasattr(part, "finish_reason") else part for part in parts]


def test_a_flush_empties_memory_and_disk_unless_a_request_is_live(frontend):
    refused, _ = frontend.send(long_request("a"), control.Flush(rid="x"))
    assert refused == control.FlushReply(rid="x", success=False)
    assert frontend.send(long_request("b"))[0].cached_tokens == 20
    assert frontend.send(control.Flush()) == [control.FlushReply(success=True)]
    assert frontend.send(long_request("c"))[0].cached_tokens == 0


@pytest.mark.parametrize(
    ("mode", "before", "after"),
    [("abort", [("a", "abort")], []), ("wait", [("a", "length")], []), ("keep", [], [("a", "length")])],
)
def test_a_pause_aborts_awaits_or_suspends_live_requests_and_holds_new_ones(frontend, mode, before, after):
    paused = frontend.send(long_request("a"), control.Pause(mode=mode), long_request("b"), long_request("c"))
    assert finish_reasons(paused) == [*before, control.PauseReply(success=True)]
    asked = frontend.send(Abort(["c"]), control.IsPaused())
    assert finish_reasons(asked) == [("c", "abort"), control.IsPausedReply(is_paused=True)]
    reply, *rows = finish_reasons(frontend.send(control.Resume()))
    assert (reply, sorted(rows)) == (control.ResumeReply(success=True), [*after, ("b", "length")])


def test_a_waiting_pause_is_answered_even_if_a_resume_ends_it(frontend):
    paused, resumed, row = frontend.send(long_request("a"), control.Pause(mode="wait"), control.Resume())
    assert (paused.success, resumed.success, row.finish_reason) == (False, True, "length")


def test_releasing_memory_is_refused(frontend):
    released, sleeping = frontend.send(control.ReleaseMemory(), control.IsSleeping())
    assert (released.success, sleeping.is_sleeping) == (False, False)


def test_latency_counts_from_the_created_time(frontend):
    frontend.send(replace(long_request("a"), created_time=time.time() - 1000), long_request("untimed"))
    state = frontend.send(control.GetState())[0].internal_state
    assert (state["first_tokens"], state["finished_requests"]) == (1, 1)
    assert 1000 <= state["first_token_seconds"] <= state["request_seconds"] < 2000


def test_an_exception_while_adding_a_request_ends_only_that_request(frontend, monkeypatch):
    frontend.step(long_request("a"))
    monkeypatch.setattr("stoker.engine.disagg.Disaggregation.fetch", lambda *_: 1 / 0)
    assert finish_reasons(frontend.send(long_request("b"))) == [("b", "abort"), ("a", "length")]
