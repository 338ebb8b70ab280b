import asyncio
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import stoker
from tests.checkpoints import write_gguf

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"max_tokens": 12, "temperature": 0}
# Left running, this would take hours, and hold up whatever waits behind it.
ENDLESS = {"max_tokens": 8000, "ignore_eos": True, "n": 200}


@pytest.fixture(scope="module")
def model(small_model_path):
    with stoker.load(small_model_path, max_running=1) as model:
        yield model


def test_every_stream_gives_the_same_reply(model):
    completion = model.chat(QUESTION, **GREEDY)
    first, rest = next(completion), list(completion)
    reply = completion.result()
    assert "Paris" in reply.text
    assert [first, *rest] == list(completion.tokens()) == reply.token_ids
    assert "".join(completion.strings()) == b"".join(completion.bytes()).decode() == reply.text
    assert list(completion.frames())[-1].usage == reply.usage
    assert reply.usage.completion_tokens == len(reply.token_ids)
    assert stoker.Reply.from_json(reply.to_json()) == reply


def test_a_reply_and_its_frames_carry_warnings(model):
    completion = model.chat([{"role": "user", "content": "cut \ud83c"}], max_tokens=10**6, stop=" ", temperature=0)
    reply = completion.result()
    assert [(one.code, one.param) for one in reply.warnings] == [
        ("repaired_text", "messages"),
        ("lowered_value", "max_tokens"),
    ]
    assert next(completion.frames()).warnings == reply.warnings == stoker.Reply.from_json(reply.to_json()).warnings
    assert model.session().complete("\ud83c", max_tokens=1).result().warnings[0].param == "prompt"
    assert model.chat(QUESTION, max_tokens=1).result().warnings == []


def test_async_reading_gives_the_same_reply(model):
    async def read():
        completion = model.chat(QUESTION, **GREEDY)
        first = await anext(completion)
        return first, "".join([piece async for piece in completion.strings()]), (await completion).text

    expected = model.chat(QUESTION, **GREEDY).result()
    assert asyncio.run(read()) == (expected.token_ids[0], expected.text, expected.text)


def test_the_blocking_calls_work_inside_a_running_loop_as_in_jupyter(model):
    async def cell():
        completion = model.complete("Once upon a time", max_tokens=4, temperature=0)
        return "".join(completion.strings()), completion.result().text, (await completion).text

    assert len(set(asyncio.run(cell()))) == 1


def test_threads_share_a_model(model):
    def sample(seed):
        return model.complete("Owls", seed=seed, max_tokens=4).result().token_ids

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sample, range(4))) == list(map(sample, range(4)))


def test_a_cancelled_completion_keeps_what_it_has(model):
    with model.complete("Owls", **ENDLESS) as completion:
        first = next(completion)
    reply = completion.result()
    assert (reply.token_ids[0], reply.finish_reason) == (first, "aborted")


def test_dropping_a_completion_stops_it_but_a_stream_keeps_it_alive(model):
    next(model.complete("Owls", **ENDLESS))
    assert len(list(model.complete("Owls", max_tokens=5, ignore_eos=True).tokens())) == 5


def test_cancelling_the_awaiting_task_stops_the_work(model):
    completion = model.complete("Owls", **ENDLESS)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(completion, 0.05))
    assert completion.result().finish_reason == "aborted"


def test_numpy_values_are_taken_as_plain_ones(model):
    from_numpy = model.complete(np.array([20, 30]), temperature=np.float64(0.5), seed=np.int64(1), max_tokens=3)
    assert list(from_numpy) == list(model.complete([20, 30], temperature=0.5, seed=1, max_tokens=3))


def test_tokenize_and_detokenize(model):
    text = "Owls 🦉<|im_end|>"
    assert model.tokenize(text)[-1] == 2
    assert model.detokenize(model.tokenize(text)) == text
    with pytest.raises(stoker.RequestError, match="token_ids"):
        model.detokenize([-1])


@pytest.mark.parametrize("options", [{"temprature": 0}, {"top_p": 2}, {"logit_bias": {10**6: 1.0}}])
def test_a_bad_option_is_raised_at_once_and_by_name(model, options):
    with pytest.raises(stoker.RequestError) as caught:
        model.chat(QUESTION, **options)
    assert [caught.value.param] == list(options)


@pytest.mark.slow
def test_a_gguf_file_brings_its_own_tokenizer_and_template(model, small_model_path, tmp_path):
    expected = model.chat(QUESTION, max_tokens=0).result().usage.prompt_tokens
    with stoker.load(write_gguf(small_model_path, tmp_path / "small.gguf")) as converted:
        reply = converted.chat(QUESTION, max_tokens=400, temperature=0).result()
    assert "Paris" in reply.text
    assert (reply.model, reply.finish_reason, reply.usage.prompt_tokens) == ("small.gguf", "stop", expected)


def test_closing_a_model_ends_its_engine_and_its_completions(small_model_path):
    before = set(psutil.Process().children())
    with stoker.load(small_model_path) as model:
        (engine,) = set(psutil.Process().children()) - before
        completion = model.complete("Owls", max_tokens=8000, ignore_eos=True)
    assert not engine.is_running()
    for attempt in (completion.result, lambda: model.complete("Owls")):
        with pytest.raises(stoker.EngineError, match="closed"):
            attempt()


def test_a_dropped_model_lasts_as_long_as_its_completion(small_model_path):
    before = set(psutil.Process().children())
    assert stoker.load(small_model_path).complete("Owls", max_tokens=2).result().usage.completion_tokens == 2
    assert set(psutil.Process().children()) == before


def test_a_failed_load_leaves_no_process(small_model_path, tmp_path):
    before = set(psutil.Process().children())
    (template := tmp_path / "broken.jinja").write_text("{% if %}")
    with pytest.raises(stoker.ModelError, match=r"broken\.jinja"):
        stoker.load(small_model_path, chat_template=template)
    with pytest.raises(stoker.ModelError, match=r"(?i)kv"):
        stoker.load(small_model_path, kv_memory="1K")
    assert set(psutil.Process().children()) == before


def test_importing_the_package_is_light_and_every_public_name_resolves():
    code = "import sys, stoker.cli.verbs; print({'numpy', 'zmq', 'tokenizers', 'jinja2', 'uvicorn'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert [getattr(stoker, name).__name__ for name in stoker.__all__] == stoker.__all__


def test_a_forked_child_is_refused_rather_than_left_waiting(model):
    def ask():
        with pytest.raises(stoker.EngineError, match="forked"):
            model.chat(QUESTION)

    child = multiprocessing.get_context("fork").Process(target=ask, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
