"""Requests and deletions that share a model do not get in each other's way."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import astuple

import stoker
from stoker.generation import pipeline
from stoker.generation.request.keywords import raw_request


@pytest.fixture(scope="module")
def model(tiny):
    with stoker.load(tiny, threads=1) as model:
        yield model


def submit(model, **hooks):
    return model._pipeline.submit(raw_request("Owls", False, None, max_tokens=30, seed=1, ignore_eos=True), **hooks)


def test_an_output_that_takes_long_to_decode_delays_no_other_request(model):
    decoding, proceed = threading.Event(), threading.Event()

    def slow(frame):
        decoding.set()
        assert proceed.wait(60)
        return frame

    heavy = submit(model, transform=slow)
    assert decoding.wait(60)
    light = submit(model).result()
    proceed.set()
    assert heavy.result().choices == light.choices


def test_frames_and_deltas_are_untracked_and_share_no_list(model):
    frames = list(submit(model).frames())
    deltas = [delta for frame in frames for delta in frame.choices]
    assert not any(map(gc.is_tracked, [*frames, *deltas]))
    lists = [value for delta in deltas for value in astuple(delta) if isinstance(value, list)]
    assert len(set(map(id, lists))) == len(lists) > len(deltas)


@pytest.mark.parametrize("kind", [ValueError, BaseException])
def test_an_exception_while_decoding_fails_only_its_request(model, kind):
    def faulty(_frame):
        raise kind

    for completion in [submit(model, transform=faulty) for _ in range(8)]:  # There are fewer threads than this.
        with pytest.raises(stoker.EngineError, match="could not be decoded"):
            completion.result()
    assert submit(model).result().finish_reason == "length"


def test_a_reply_is_stored_even_if_no_thread_can_be_started(model, monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    stored = []
    frames = list(submit(model, on_complete=stored.extend).frames())
    assert (stored, frames[-1].last) == (frames, True)


def test_a_model_may_load_during_a_deletion(model, tiny, monkeypatch):
    told, loaded = [], []

    def forget(self, erased):
        told.append(self)
        if not loaded:
            with ThreadPoolExecutor() as pool:
                loaded.append(pool.submit(stoker.load, tiny, threads=1).result(60))

    monkeypatch.setattr(pipeline.Pipeline, "forget", forget)
    pipeline.forget_in_loaded_models(["one", "two"])
    loaded[0].close()
    assert told.count(model._pipeline) == 2
