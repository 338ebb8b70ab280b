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


def long(rid):
    return message(rid, prompt(1, 21), ignore_eos=True)


def endings(parts):
    return [(part.rid, part.finish_reason) if hasattr(part, "finish_reason") else part for part in parts]


def test_a_flush_empties_memory_and_disk_but_not_under_a_live_request(frontend):
    refused, _ = frontend.send(long("a"), control.Flush(rid="x"))
    assert refused == control.FlushReply(rid="x", success=False)
    assert frontend.send(long("b"))[0].cached_tokens == 20
    assert frontend.send(control.Flush()) == [control.FlushReply(success=True)]
    assert frontend.send(long("c"))[0].cached_tokens == 0


@pytest.mark.parametrize(
    ("mode", "before", "after"),
    [("abort", [("a", "abort")], []), ("wait", [("a", "length")], []), ("keep", [], [("a", "length")])],
)
def test_a_pause_ends_awaits_or_freezes_live_requests_and_holds_new_ones(frontend, mode, before, after):
    paused = frontend.send(long("a"), control.Pause(mode=mode), long("b"), long("c"))
    assert endings(paused) == [*before, control.PauseReply(success=True)]
    asked = frontend.send(Abort(["c"]), control.IsPaused())
    assert endings(asked) == [("c", "abort"), control.IsPausedReply(is_paused=True)]
    reply, *rows = endings(frontend.send(control.Resume()))
    assert (reply, sorted(rows)) == (control.ResumeReply(success=True), [*after, ("b", "length")])


def test_a_pause_that_is_overtaken_is_still_answered(frontend):
    paused, resumed, row = frontend.send(long("a"), control.Pause(mode="wait"), control.Resume())
    assert (paused.success, resumed.success, row.finish_reason) == (False, True, "length")


def test_releasing_memory_is_refused(frontend):
    released, sleeping = frontend.send(control.ReleaseMemory(), control.IsSleeping())
    assert (released.success, sleeping.is_sleeping) == (False, False)


def test_latency_counts_from_the_created_time(frontend):
    frontend.send(replace(long("a"), created_time=time.time() - 1000), long("untimed"))
    state = frontend.send(control.GetState())[0].internal_state
    assert (state["first_tokens"], state["finished_requests"]) == (1, 1)
    assert 1000 <= state["first_token_seconds"] <= state["request_seconds"] < 2000


def test_a_fault_while_taking_a_request_ends_only_that_request(frontend, monkeypatch):
    frontend.turn(long("a"))
    monkeypatch.setattr("stoker.engine.disagg.Disaggregation.fetch", lambda *_: 1 / 0)
    assert endings(frontend.send(long("b"))) == [("b", "abort"), ("a", "length")]
