import base64
import threading

import msgspec
import pytest

import stoker
from stoker.generation.request.keywords import chat_request
from stoker.models.tokenizers.loading import folder_tokenizer
from stoker.request_warnings import collect_warnings
from stoker.sessions.records import Content, Turn, tokens_of
from stoker.sessions.store import SessionStore
from stoker.tasks.turns.new_turn import SessionRef, submit_in_session
from stoker.tasks.turns.replay import Replayer
from stoker.tasks.turns.store import open_store
from tests.fim_models import write_fim_model
from tests.runtimes.native.families.vision import write_smolvlm
from tests.servers import user
from tests.sessions.files import restore_version_1

SHORT = {"max_tokens": 4, "temperature": 0}
RANDOM = {"temperature": 1.2, "frequency_penalty": 0.8, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(small_model_path):
    with stoker.load(small_model_path, context=512, kv_memory="48M") as model:
        yield model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A SentencePiece vocabulary, and a template that shortens every reply but the last."""
    folder = write_fim_model(tmp_path_factory.mktemp("tiny"), "codestral")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<s>{{ m.role }}:"
        "{{ m.content[:2] if m.role == 'assistant' and loop.revindex > 2 else m.content }}</s>"
        "{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
    )
    with stoker.load(folder) as model:
        yield model


def tokens(session, rid=None):
    return tokens_of(open_store().path(session.id, rid))


def decoded(model, session):
    return model.detokenize(tokens(session))


def test_stateless_requests_make_no_store(model, home):
    assert model.chat(user("Hi"), **SHORT).result().session is None
    assert not (home / "data").exists()


def test_a_turn_replays_the_ids_that_the_model_wrote(model):
    (letter,) = model.tokenize("o")
    assert len(model.tokenize("o" * 40)) < 40
    session = model.session()
    first = session.chat(user("Hoot"), max_tokens=40, logit_bias={letter: 100}).result()
    before = tokens(session)
    assert before[-40:] == first.token_ids == [letter] * 40

    second = session.chat(user("Again"), **SHORT).result()
    assert tokens(session)[: len(before)] == before
    assert second.usage.cached_tokens > len(before) - 33
    history = [*user("Hoot"), {"role": "assistant", "content": first.text}, *user("Again")]
    assert model.chat(history, max_tokens=0).result().usage.prompt_tokens < second.usage.prompt_tokens
    assert decoded(model, session).endswith(
        f"{'o' * 40}<|im_end|>\n<|im_start|>user\nAgain<|im_end|>\n<|im_start|>assistant\n{second.text}"
    )


def test_a_cut_reply_continues_as_the_uncut_one(model):
    session = model.session()
    parts = [session.chat(user("Tell a story"), max_tokens=5, **RANDOM).result()]
    parts += [model.session(session.id).resume(max_tokens=count).result() for count in (4, 7)]
    first, *_, last = session.export()["turns"]
    uncut = model.chat(user("Tell a story"), max_tokens=16, seed=first["sampling"]["seed"], **RANDOM).result()
    assert [token for part in parts for token in part.token_ids] == uncut.token_ids
    assert [part.usage.completion_tokens for part in parts] == [5, 4, 7]
    assert last["reply"]["content"] == uncut.text

    again = session.resume(offset=first["prompt_tokens"] + 2, max_tokens=6).result()
    assert again.token_ids == uncut.token_ids[2:8]
    with pytest.raises(stoker.RequestError, match="no cut reply"):
        model.session().resume()


def test_a_reply_resumes_inside_a_character_or_a_constraint(model):
    session = model.session()
    assert session.chat(user("Draw"), choice=["🦉🦉 owl"], max_tokens=1, temperature=0).result().text == "\ufffd"
    assert session.resume().result().finish_reason == "stop"
    assert session.export()["turns"][-1]["reply"]["content"] == "🦉🦉 owl"
    with pytest.raises(stoker.RequestError, match="no cut reply"):
        session.resume()
    before = tokens(session)
    session.chat(user("More"), **SHORT).result()
    assert tokens(session)[: len(before)] == before


def test_a_cancelled_reply_is_stored_and_can_resume(model):
    session = model.session()
    completion = session.complete("Once", max_tokens=400, seed=3, **RANDOM)
    next(completion)
    completion.cancel()
    cut = completion.result()
    assert cut.finish_reason == "aborted"
    whole = cut.token_ids + session.resume(max_tokens=3).result().token_ids
    assert whole == model.complete("Once", max_tokens=len(whole), seed=3, **RANDOM).result().token_ids


def test_branch_replace_fork_and_offset(model):
    session = model.session()
    root = session.chat(user("One"), **SHORT).result()
    rid = root.session.rid
    session.chat(user("Two"), **SHORT).result()
    fork = session.fork()
    session.chat(user("Three"), rid=rid, **SHORT).result()
    assert "Two" not in decoded(model, session)
    assert len(session.export()["turns"]) == 3

    session.chat(user("Four"), rid=rid, replace=True, offset=root.usage.prompt_tokens + 1, **SHORT).result()
    assert [turn["messages"] for turn in session.export()["turns"]] == [user("One"), user("Four")]
    session.chat(user("Five"), **SHORT).result()
    assert f"assistant\n{model.detokenize(root.token_ids[:1])}<|im_end|>" in decoded(model, session)
    assert f"{root.text}<|im_end|>\n<|im_start|>user\nTwo" in decoded(model, fork)
    for offset in (3, 9999):
        with pytest.raises(stoker.RequestError, match="offset"):
            session.chat(user("Six"), offset=offset)


def test_a_continued_message_stays_one_message(model):
    session = model.session()
    begun = [*user("Count"), {"role": "assistant", "content": "1, 2,"}]
    reply = session.chat(begun, continue_final_message=True, **SHORT).result()
    session.chat(user("On"), **SHORT).result()
    assert f"assistant\n1, 2,{reply.text}<|im_end|>" in decoded(model, session)


def test_deleting_drops_the_kv_blocks_that_no_fork_uses(model):
    session = model.session()
    session.complete(list(range(1000, 1040)), max_tokens=1).result()
    fork = session.fork()
    session.complete(list(range(2000, 2060)), max_tokens=1).result()
    whole = tokens(session)
    session.delete()
    assert model.complete(whole, max_tokens=1).result().usage.cached_tokens == 32
    assert tokens(fork) == whole[:41]


def test_deleting_under_a_live_turn_drops_its_kv_blocks_too(model):
    session = model.session()
    session.complete(list(range(3000, 3040)), max_tokens=1).result()
    session.fork()
    session.complete(list(range(4000, 4030)), max_tokens=1).result()
    whole = [*tokens(session), *range(5000, 5030)]
    live = session.complete(whole[-30:], ignore_eos=True)
    next(live)
    session.delete()
    live.cancel()
    with pytest.raises(stoker.RequestError, match="deleted or replaced"):
        live.result()
    assert model.complete(whole, max_tokens=1).result().usage.cached_tokens == 32


def test_the_last_frame_waits_for_the_disk_and_other_streams_do_not(model, monkeypatch):
    storing, proceed, append = threading.Event(), threading.Event(), SessionStore.append

    def slowly(*arguments, **keywords):
        storing.set()
        proceed.wait(60)
        append(*arguments, **keywords)

    monkeypatch.setattr(SessionStore, "append", slowly)
    session = model.session()
    completion = session.complete("Owls", max_tokens=1)
    assert storing.wait(60)
    assert model.complete("Owls", max_tokens=1).result().token_ids
    session.delete()
    proceed.set()
    frames = []
    with pytest.raises(stoker.RequestError, match="deleted or replaced"):
        frames.extend(completion.frames())
    assert not any(frame.last for frame in frames)


def test_a_session_from_a_version_1_store_continues(model, home):
    restore_version_1(home)
    (info,) = open_store().recent()
    session = model.session(info.id)
    before = tokens(session)
    session.resume(max_tokens=2).result()
    session.chat(user("Thanks"), **SHORT).result()
    assert tokens(session)[: len(before)] == before
    assert "My name is Ada." in decoded(model, session)


def test_another_tokenizer_is_refused_by_name(model, tiny):
    session = model.session()
    session.complete("Hi", **SHORT).result()
    with pytest.raises(stoker.RequestError, match=f"{model.name}.*{tiny.name}") as refusal:
        tiny.session(session.id).complete("Hi")
    assert refusal.value.code == "tokenizer_mismatch"


def test_turns_that_the_template_rewrites_are_tokenized_again(tiny):
    session, letter = tiny.session(), tiny.tokenize("x")[-1]
    for text in "abc":
        session.chat(user(text), max_tokens=5, logit_bias={letter: 100}).result()
    turns = "<s>user:a</s><s>assistant:xx</s><s>user:b</s><s>assistant:xxxxx</s><s>user:c</s><s>assistant:"
    assert tokens(session) == tiny.tokenize(turns) + [letter] * 5


def test_raw_text_joins_without_a_start_token_or_a_space(tiny):
    session = tiny.session()
    session.complete("ab", max_tokens=0).result()
    session.complete("cd", max_tokens=0).result()
    assert tokens(session) == tiny.tokenize("abcd", add_bos=True)
    session.complete("X", offset=3, max_tokens=0).result()
    assert tokens(session) == tiny.tokenize("aX", add_bos=True)
    with pytest.raises(stoker.RequestError, match="raw prompt"):
        session.chat(user("Hi"))


def test_only_what_is_new_is_tokenized_and_no_marker_is_split(small_model_path, monkeypatch):
    earlier, later = folder_tokenizer(small_model_path), folder_tokenizer(small_model_path)
    first = Replayer(earlier, [])
    prompt = first.encode(earlier.controls.mark("<|im_start|>old words\n"))
    content = Content(model="", tokenizer="", prompt_tokens=len(prompt), sampling={}, rendered=first.rendered)
    # The reply was ended by the stop string "[", with which every marker begins.
    added = [*prompt, *earlier.encode("yes"), *earlier.encode("[")]
    path = [Turn(rid="a", parent=None, created=0, shared=0, added=added, content=content)]

    text, seen, encode = "<|im_start|>old words\nyes<|im_end|>new", [], later.encode_marked
    monkeypatch.setattr(later, "encode_marked", lambda marked: seen.append(marked) or encode(marked))
    assert Replayer(later, path).encode(later.controls.mark(text)) == earlier.encode(text)
    assert later.controls.unmark("".join(seen)) == "<|im_end|>new"


def carry_over(model, session, messages, **place):
    ref = SessionRef(session.id, carry_over=True, **place)
    request = chat_request(messages, max_tokens=4, temperature=0, ignore_eos=True)
    with collect_warnings():
        return submit_in_session(model._pipeline, open_store(), request, ref).result()


def test_messages_are_carried_over_to_another_tokenizer_and_back(model, tiny):
    session, messages = model.session(), []
    for speaker, text in zip((model, tiny, model, model), "abcd", strict=True):
        reply = carry_over(speaker, session, user(text))
        messages += user(text)
        assert tokens(session) == speaker.tokenize(speaker.render(messages)) + reply.token_ids
        messages.append({"role": "assistant", "content": reply.text})
    turns = session.export()["turns"]
    assert [turn["shared_tokens"] for turn in turns] == [0, 0, 0, turns[2]["total_tokens"]]

    with pytest.raises(stoker.RequestError) as cut:
        carry_over(tiny, session, user("e"), offset=turns[-1]["total_tokens"] - 1)
    with pytest.raises(stoker.RequestError) as unasked:
        tiny.session(session.id).chat(user("e"))
    assert cut.value.code == unasked.value.code == "tokenizer_mismatch"


def test_images_that_are_carried_over_leave_only_the_prompt_of_a_text_model(model, tmp_path):
    gif = base64.b64decode("R0lGODlhAgACAIEAAP8AAAD/AAAA/////ywAAAAAAgACAAAIBwABBBAwICAAOw==")
    question = user([{"type": "image", "image": gif}, {"type": "text", "text": "What?"}])
    with stoker.load(write_smolvlm(tmp_path / "vision")) as vision:
        session = vision.session()
        session.chat(question, **SHORT).result()
        (warning,) = carry_over(model, session, user("And?")).warnings
        assert warning.code == "omitted_content"
        assert session.export()["turns"][-1]["warnings"] == [msgspec.to_builtins(warning)]
        assert "[An image was left out: this model takes no images.]\nWhat?" in decoded(model, session)
        before = tokens(session)
        model.session(session.id).resume(max_tokens=2).result()
        assert tokens(session)[:-2] == before
        with pytest.raises(stoker.RequestError, match="image"):
            carry_over(model, session, question)
        assert carry_over(vision, session, user("Now?")).warnings == []
    first, *_, last = open_store().path(session.id)
    assert last.content.media == first.content.media != []
