"""Engines that die, hang or cannot start, as a caller sees them."""

import os
import signal
import subprocess
import sys
from queue import SimpleQueue
from types import SimpleNamespace

import psutil
import pytest

import stoker
from stoker.engine_client import supervisor
from tests.engine.driving import request
from tests.faults.sitecustomize import POISON
from tests.servers import wait_until

SCORED = {"seed": 5, "temperature": 0.9, "logprobs": True, "top_logprobs": 2, "max_tokens": 40, "ignore_eos": True}
KINDS = [
    {"echo": True},
    {"n": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"regex": "([a-m]{2} ){30}"},
    {"min_tokens": 30, "stop": "e"},
]


@pytest.fixture(scope="module")
def model(small_model_path, faults):
    with stoker.load(small_model_path, speculate="off") as model:
        yield model


def engine_of(model):
    return model._pipeline.engine


def replies(completions):
    return [(reply.choices, reply.usage.completion_tokens) for reply in map(stoker.Completion.result, completions)]


def start_all(model):
    completions = [model.complete("Owls hunt", **SCORED | kind) for kind in KINDS]
    for completion in completions:
        next(completion)
    return completions


@pytest.fixture(scope="module")
def expected(model):
    return replies(start_all(model))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
@pytest.mark.slow
def test_replies_resume_with_the_same_bits(model, expected, ending, faults, monkeypatch):
    """The engine signals itself at every 25th step. Each reply takes at least 30, so each is interrupted midway."""
    restarts = engine_of(model).restarts
    if ending == signal.SIGSTOP:
        monkeypatch.setattr(supervisor, "CHECK_SECONDS", 0.2)
    (faults / "signal").write_text(str(int(ending)))
    try:
        assert replies(start_all(model)) == expected
    finally:
        (faults / "signal").unlink()
    assert engine_of(model).restarts > restarts


def test_an_engine_that_fails_in_every_third_step_still_finishes(model, faults):
    whole = model.complete("Owls", **SCORED | {"max_tokens": 5}).result()
    (faults / "third step").touch()
    os.kill(engine_of(model).pids[0], signal.SIGKILL)
    assert model.complete("Owls", **SCORED | {"max_tokens": 5}).result() == whole
    (faults / "third step").unlink()


@pytest.mark.slow
def test_a_request_that_kills_the_engine_fails_alone(model, expected):
    completions = start_all(model)
    poison = model.complete([5, POISON])
    with pytest.raises(stoker.EngineError) as caught:
        poison.result()
    assert caught.value.code == "engine_crashed"
    assert replies(completions) == expected


def test_cancelling_works_during_a_restart(model):
    completion = model.complete("Owls", max_tokens=8000, ignore_eos=True)
    next(completion)
    os.kill(engine_of(model).pids[0], signal.SIGKILL)
    completion.cancel()
    assert completion.result().finish_reason == "aborted"


def test_requests_fail_while_the_engine_cannot_start_and_work_once_it_can(model, faults):
    completion = model.complete("Owls", max_tokens=8000, ignore_eos=True)
    next(completion)
    (faults / "no start").touch()
    os.kill(engine_of(model).pids[0], signal.SIGKILL)
    for attempt in (completion.result, lambda: model.complete("Owls")):
        with pytest.raises(stoker.EngineError, match="does not start again"):
            attempt()
    (faults / "no start").unlink()
    wait_until(lambda: engine_of(model).alive)
    assert model.complete("Owls", max_tokens=1).result().usage.completion_tokens == 1


def test_an_engine_never_outlives_a_killed_parent(small_model_path):
    program = "import stoker, sys; m = stoker.load(sys.argv[1]); c = m.complete('a', n=9); print(flush=True); input()"
    command = [sys.executable, "-c", program, small_model_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (engine,) = psutil.Process(parent.pid).children()
        parent.kill()
    assert wait_until(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)


def test_a_request_that_cannot_be_encoded_fails_alone(model):
    outputs = SimpleQueue()
    engine_of(model).submit([request("huge", [1], thinking_budget=10**30)], SimpleNamespace(on_output=outputs.put))
    assert outputs.get(timeout=60).failure.kind == "refusal"
    assert model.complete("Owls", max_tokens=1).result().usage.completion_tokens == 1
