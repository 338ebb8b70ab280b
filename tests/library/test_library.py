import asyncio
import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from importlib.metadata import version
from operator import or_
from types import UnionType
from typing import Union, get_args, get_origin, get_type_hints

import numpy as np
import psutil
import pytest

import stoker
from stoker.options import EngineKeywords, EngineOptions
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


def test_a_misspelt_keyword_gets_a_suggestion(model):
    calls = {
        "max_tokens": lambda: model.chat("Hi", max_new_tokens=1),
        "json_schema": lambda: model.render("Hi", json_shema=None),
        "echo": lambda: model.complete("Hi", ecoh=True),
        "fim_mode": lambda: model.infill("a", "b", fimmode="psm"),
        "offset": lambda: model.session().chat("Hi", ofset=1),
        "seed": lambda: model.session().resume(Seed=1),
        "context": lambda: stoker.load("unused", contxt=8),
        "chat_template": lambda: stoker.load("unused", chat_templte=None),
    }
    for meant, call in calls.items():
        with pytest.raises(stoker.RequestError, match=rf"is not supported; did you mean {meant}\?"):
            call()


def test_the_keywords_of_load_are_the_engines_options():
    def as_typed_by_users(hint):
        if get_origin(hint) in (Union, UnionType):
            return reduce(or_, map(as_typed_by_users, get_args(hint)))
        return Sequence[get_args(hint)[0]] if get_origin(hint) is tuple else hint

    keywords, options = get_type_hints(EngineKeywords), get_type_hints(EngineOptions)
    assert keywords.keys() == options.keys()
    for name, hint in options.items():
        size = str if name in ("kv_memory", "disk_cache") else None
        mapping = Mapping[str, str | os.PathLike[str]] if name == "lora" else None
        assert keywords[name] == as_typed_by_users(hint) | size | mapping | None, name


def test_a_string_is_one_user_message_and_render_gives_its_prompt(model):
    text = QUESTION[0]["content"]
    expected = model.chat(QUESTION, max_tokens=3, seed=1).result().token_ids
    for chat in (model.chat, model.session().chat):
        assert chat(text, max_tokens=3, seed=1).result().token_ids == expected
    assert model.complete(model.render(text), max_tokens=3, seed=1).result().token_ids == expected
    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    assert model.render(begun, continue_final_message=True) == model.render(text) + "It is"
    long = [{"role": "user", "content": "owl " * 9000}, {"role": "assistant", "content": "Yes"}, *QUESTION]
    assert model.render(long, truncation="auto") == model.render(text) != model.render(long)


def test_a_timeout_leaves_the_work_running(model):
    with model.complete("Owls", **ENDLESS):
        waiting = model.complete("Owls", max_tokens=1, ignore_eos=True, priority="background")
        for timeout in (0, 0.01):
            with pytest.raises(TimeoutError):
                waiting.result(timeout)
    assert waiting.result(timeout=600).finish_reason == waiting.result(timeout=0).finish_reason == "length"


def test_reprs_are_short_and_useful(model):
    completion = model.complete("Owls " * 30, max_tokens=1, temperature=0, echo=True, logprobs=True)
    reply = completion.result()
    assert re.fullmatch(r"Reply\(text='Owls.{,80}', finish_reason='length', prompt_tokens=\d+, \w+=1\)", repr(reply))
    assert len(repr(reply.choices)) < 130
    assert repr(completion) == f"<Completion of {model.name}: done, 1 tokens>"
    assert repr(model) == f"<Model {model.name}: context {model.context}>"
    assert (session := model.session()).id in repr(session)


def test_a_model_is_an_async_context_manager(tiny):
    async def use():
        async with stoker.load(tiny) as model:
            await model.complete("a", max_tokens=1)
        return model

    assert repr(asyncio.run(use())).endswith("closed>")


def test_the_version_is_that_of_the_installed_package():
    assert stoker.__version__ == version("stoker")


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
    reply = stoker.load(small_model_path).complete("Owls", max_tokens=2, ignore_eos=True).result()
    assert reply.usage.completion_tokens == 2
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
