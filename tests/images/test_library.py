"""Image models through the library, including sessions."""

import json
import os
import signal

import numpy as np
import pytest
from PIL import Image, ImageDraw

import stoker
from stoker.block_files import root_folder
from tests.images import samples
from tests.images.samples import encoded, image, noise, saved, user_message
from tests.servers import wait_until
from tests.sessions.files import on_disk

SCORED = {"seed": 3, "temperature": 1, "max_tokens": 6, "ignore_eos": True, "logprobs": True}
FAMILIES = pytest.mark.parametrize("family", ["smolvlm", "gemma3"])


def encoded_tiles(model):
    return model._pipeline.engine.state(60).viewed_tiles


def scores(completion):
    return [(entry.token_id, entry.logprob) for entry in completion.result().choices[0].logprobs]


@pytest.mark.slow
def test_smolvlm_describes_a_drawing():
    drawing = Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(drawing).ellipse((80, 80, 320, 320), "red")
    with stoker.load(samples.REAL_MODEL, context=512) as model:
        question = user_message(image(drawing, detail="low"), "What is in this image?")
        answer = model.chat(question, temperature=0, max_tokens=12).result().text.lower()
    assert "red" in answer
    assert "circle" in answer


@FAMILIES
def test_logits_agree_with_transformers(models, family, expected):
    reply = models[family].chat(samples.conversation(), max_tokens=1, temperature=0, logprobs=True, top_logprobs=20)
    (first,), reference = reply.result().choices[0].logprobs, expected[f"{family}.logprobs"]
    ids, values = zip(*((top.token_id, top.logprob) for top in first.top), strict=True)
    assert np.abs(values - reference[list(ids)]).mean() < 0.005


@FAMILIES
def test_an_image_is_encoded_once_and_shares_nothing_with_another(models, family, tmp_path):
    model, one, other = models[family], noise(seed=5), noise(seed=6)
    why = "Look at it for a good while. Why?"
    cold, tiles = scores(model.chat(user_message(image(one), why), **SCORED)), encoded_tiles(model)
    follow_up = [*user_message(image(one), why), {"role": "assistant", "content": "Because."}, *user_message("How?")]
    assert model.chat(follow_up, **SCORED).result().usage.cached_tokens >= 64
    model.chat(user_message("Another question", image(one)), **SCORED).result()
    one.save(tmp_path / "one.png")
    assert (scores(model.chat(user_message(image(one), why), **SCORED)), encoded_tiles(model)) == (cold, tiles)
    for source in (tmp_path / "one.png", saved(one), samples.data_url(saved(one))):
        assert scores(model.chat(user_message(image(source), why), **SCORED)) == cold

    reply = model.chat(user_message(image(other), why), **SCORED)
    assert reply.result().usage.cached_tokens == 0
    assert cold != scores(reply) == scores(model.chat(user_message(image(other), why), **SCORED, cache_salt="cold"))


def test_a_reply_has_the_same_bits_after_a_crash_before_and_after_its_first_token(model):
    question, long, engine = (
        user_message(image(noise(seed=7)), "Why?"),
        SCORED | {"max_tokens": 200},
        model._pipeline.engine,
    )
    whole, restarts = scores(model.chat(question, **long)), engine.restarts
    os.kill(engine.pids[0], signal.SIGSTOP)
    completion = model.chat(question, **long, cache_salt="crash")
    os.kill(engine.pids[0], signal.SIGKILL)
    next(completion)
    os.kill(engine.pids[0], signal.SIGKILL)
    assert scores(completion) == whole
    wait_until(lambda: engine.restarts == restarts + 2)


def test_a_string_names_no_file(model, tmp_path):
    noise().save(file := tmp_path / "photo.png")
    for source in (str(file), file.as_uri()):
        with pytest.raises(stoker.RequestError, match=r"pathlib\.Path"):
            model.chat(user_message(image(source)))


def test_a_session_keeps_its_images(model, folders, tmp_path):
    (file := tmp_path / "photo.png").write_bytes(saved(noise(seed=8)))
    session, constrained = model.session(), SCORED | {"regex": "[a-z]{6}", "ignore_eos": False, "max_tokens": 20}
    first = session.chat(user_message("See", image(file, detail="low")), **constrained).result()
    file.unlink()
    exported = json.loads(json.dumps(session.export()))["turns"][0]["messages"]
    more = user_message(image(noise(seed=9), detail="low"), "And this?")
    stateless = scores(model.chat([*exported, {"role": "assistant", "content": first.text}, *more], **SCORED))
    assert scores(session.fork().chat(more, **SCORED)) == stateless
    with stoker.load(folders["smolvlm"], **samples.UNQUANTIZED) as restarted:
        assert scores(restarted.session(session.id).chat(more, **SCORED, cache_salt="cold")) == stateless


def test_resumed_and_raw_turns_keep_the_image(model):
    question, greedy = user_message(image(noise(seed=10)), "Why?"), SCORED | {"temperature": 0}
    whole, session = scores(model.chat(question, **greedy | {"max_tokens": 8})), model.session()
    session.chat(question, **greedy | {"max_tokens": 2}).result()
    assert scores(session.resume(max_tokens=2, logprobs=True)) == whole[2:4]
    assert scores(session.complete([whole[4][0]], **greedy | {"max_tokens": 1})) == whole[5:6]
    assert scores(session.resume(max_tokens=2, logprobs=True)) == whole[6:]
    with pytest.raises(stoker.RequestError, match="inside an image"):
        session.complete("a", offset=40)


def test_deleting_erases_the_image_and_its_kv_blocks(model, stoker_home):
    def block_files():
        return {file for file in root_folder().rglob("*") if file.suffix in (".whole", ".part")}

    before, data, session = block_files(), saved(noise(seed=11)), model.session()
    question, trace = user_message(image(data), "Why?"), encoded(data)[200:240].encode()
    length = session.chat(question, max_tokens=1).result().usage.prompt_tokens
    wait_until(lambda: len(block_files() - before) >= length // 32)
    written, tiles = block_files() - before, encoded_tiles(model)
    assert trace in on_disk(stoker_home / "data")
    session.delete()
    assert trace not in on_disk(stoker_home / "data")
    assert len(written - block_files()) == length // 32
    assert model.chat(question, max_tokens=1).result().usage.cached_tokens == 0
    assert encoded_tiles(model) > tiles
