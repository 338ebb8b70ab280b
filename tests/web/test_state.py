"""Nothing that a user typed or was shown is dropped unasked, and the page shows what the store holds."""

import re
import time
from contextlib import closing

from tests.servers import Clients, suspended, wait_until
from tests.web.browsers import expect
from tests.web.chats import ENDLESS, attach, choose, png, saved_items, sessions, start_long_reply, stored_turns, texts

CODE = "    if a:\n\treturn  1 \n\n"


def notice(user):
    return user.page.locator("#notice")


def edit_form(user):
    return user.page.get_by_role("form", name="Edit")


def asks_before_closing(user):
    return not user.page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")


def test_a_refused_message_returns_to_the_box(user, server):
    long = "word " * 13_600
    user.start(long)
    error = user.page.locator("#composer").get_by_role("alert")
    expect(error).to_contain_text("context")
    expect(user.box).to_have_value(long)
    user.page.reload()
    expect(user.box).to_have_value(long)
    user.box.press("Enter")
    expect(error).to_be_visible()
    user.say("Shorter")
    expect(texts(user)).to_have_text(["Shorter", "Yes"])
    expect(user.page.locator("#chat-list a")).to_contain_text(["Shorter"])
    assert len(stored_turns(server)) == 1
    assert saved_items(user) == []


def test_a_refused_first_message_does_not_undo_a_renaming(user, server):
    user.script("Yes", top_p=7)
    user.start("One")
    expect(user.page.locator("#composer").get_by_role("alert")).to_contain_text("top_p")
    server.http.patch(f"/v1/sessions/{sessions(server)[0]['id']}", json={"title": "Mine"}).raise_for_status()
    user.script("Yes")
    user.say("Two")
    assert sessions(server)[0]["title"] == "Mine"


def test_a_failed_edit_outlasts_the_next_message_and_a_reload(user, server):
    user.say("One")
    user.script("Yes", top_p=7)
    user.button("Edit").click()
    user.page.keyboard.type(" more\n")
    expect(user.last.get_by_role("alert")).to_contain_text("top_p")
    user.script("No")
    user.start("Two")
    expect(texts(user)).to_have_text(["One", "Yes", "One more", "Two", "No"])
    user.page.reload()
    expect(texts(user)).to_have_text(["One", "Yes", "One more", "Two", "No"])
    user.button("Try again").click()
    expect(texts(user)).to_have_text(["One more", "No"])
    user.reply()
    assert [turn["messages"][0]["content"] for turn in stored_turns(server)] == ["One", "Two", "One more"]


def test_a_reload_in_mid_reply_keeps_the_question_and_the_answer(user, server):
    user.say("One")
    shown = start_long_reply(user, "Two")
    user.page.reload()
    expect(user.last.locator(".figures")).to_contain_text("Stopped")
    expect(texts(user)).to_contain_text(["One", "Yes", "Two", shown])
    user.script("Yes")
    user.say("Three")
    turns = stored_turns(server)
    assert [turn["parent"] for turn in turns] == [None, turns[0]["rid"], turns[1]["rid"]]
    assert saved_items(user) == []


def test_a_turn_whose_rid_never_reached_the_page_is_recognised(user, server):
    user.say("One")
    user.page.route("**/chat/completions", lambda route: route.abort())  # A reload does this just before it unloads.
    user.device.tolerate_outage()
    user.start("Two")
    expect(user.button("Try again")).to_be_visible()
    body = {"model": "text-model", "messages": [{"role": "user", "content": "Two"}], "choice": ["No"]}
    server.post("/v1/chat/completions", session={"id": sessions(server)[0]["id"]}, **body).raise_for_status()
    user.page.reload()
    expect(texts(user)).to_have_text(["One", "Yes", "Two", "No"])
    user.reply()
    expect(user.box).to_have_value("")


def test_the_server_stops_crashes_and_comes_back(start_server, two_models, visit):
    server = start_server(*two_models, faulty=True)
    user = visit(server)
    user.device.tolerate_outage()
    user.script("Yes")
    user.say("One")
    user.set("More request fields", ENDLESS | {"max_tokens": 1000})
    (engine,) = server.engines
    with suspended([engine]):
        user.start("Two")
        # The engine runs only for moments between looks at the page, so a slow browser cannot miss the reply.
        while not user.page.locator("article[aria-busy] .prose p").is_visible():
            assert user.page.locator("article footer, .failure").count() == 1
            engine.resume()
            time.sleep(0.005)
            engine.suspend()
            user.page.wait_for_timeout(30)
        server.process.terminate()
        wait_until(lambda: server.http.get("/health").json()["status"] == "draining")
        assert user.button("Stop").is_visible()
    whole = user.reply().text_content()
    expect(user.last.locator(".figures")).to_contain_text("1000 tokens")
    server.stop()
    user.start("Three")
    expect(user.last.get_by_role("alert")).to_have_text("The connection to the server was lost.")
    expect(notice(user)).to_contain_text("The server cannot be reached")
    server.start()
    expect(user.page.get_by_text("cannot be reached")).to_have_count(0)
    expect(user.last).to_contain_text("Three")
    user.button("Discard").click()
    assert stored_turns(server)[1]["reply"]["content"].strip() in whole

    shown = start_long_reply(user, "Three")
    server.process.kill()
    server.stop()
    expect(user.last.get_by_role("alert")).to_have_text("The connection to the server was lost.")
    with user.page.expect_event("requestfailed", lambda request: request.url.endswith("/completions")):
        user.button("Try again").click()
    expect(user.button("Try again")).to_be_enabled()
    expect(user.last.locator(".reply")).to_contain_text(shown)
    server.start()
    user.page.reload()
    expect(user.turns).to_have_count(3)
    expect(user.last.locator(".reply")).to_contain_text(shown)
    user.script("Yes")
    user.button("Try again").click()
    expect(user.reply()).to_have_text("Yes", use_inner_text=True)
    turns = stored_turns(server)
    assert [turn["parent"] for turn in turns] == [None, turns[0]["rid"], turns[1]["rid"]]


def test_a_draft_stays_with_its_chat(user):
    page = user.page
    user.say("One")
    user.box.fill("For the first")
    page.get_by_role("link", name="New chat").click()
    expect(user.box).to_have_value("")
    page.keyboard.type("For a new one")
    page.reload()
    expect(user.box).to_have_value("For a new one")
    page.get_by_role("link", name="One").click()
    expect(user.box).to_have_value("For the first")


def test_an_open_edit_outlasts_branch_arrows_and_a_reload(user):
    user.say("One")
    user.script("No")
    user.button("Regenerate").click()
    user.reply()
    user.button("Edit").click()
    user.page.keyboard.type(" more")
    user.page.keyboard.press("Escape")
    box = edit_form(user).get_by_role("textbox")
    user.button("Previous branch").click()
    expect(texts(user)).to_have_text(["One", "Yes"])
    expect(box).to_have_value("One more")
    user.page.reload()
    user.button("Next branch").dispatch_event("click", {"detail": 2})  # The arrows take clicks in quick succession.
    expect(texts(user)).to_have_text(["No"])
    expect(box).to_have_value("One more")
    user.button("Cancel").click()
    expect(texts(user)).to_have_text(["One", "No"])
    assert saved_items(user) == []


def test_a_new_chat_has_its_entry_and_address_at_once_and_another_tab_follows_it(user, server):
    start_long_reply(user, "One")
    expect(user.page.get_by_role("link", name="One")).to_be_visible()
    assert user.page.url.endswith(f"#{sessions(server)[0]['id']}")
    other = user.new_tab()
    expect(texts(other)).to_have_text(["One", re.compile("[a-z]")])
    other.button("Stop").click()
    expect(other.last.locator(".figures")).to_contain_text("Stopped")
    expect(user.last.locator(".figures")).to_contain_text("Stopped")
    other.reply()
    other.box.fill("Shared")
    expect(user.box).to_have_value("Shared")


def test_typed_text_is_sent_unchanged(user, server):
    user.set("System prompt", CODE)
    user.say(CODE)
    user.button("Edit").click()
    edit_form(user).get_by_label("You").fill(f" {CODE}")
    user.button("Send as a new branch").click()
    user.reply()
    sent = [[message["content"] for message in turn["messages"]] for turn in stored_turns(server)]
    assert sent == [[CODE, CODE], [CODE, f" {CODE}"]]


def test_a_stopped_reply_continues_and_is_described_whole(user, server):
    start_long_reply(user, "Go on", odd=1)
    user.box.press("Escape")
    user.reply()
    expect(user.last.locator(".figures")).to_contain_text("Stopped")
    expect(user.last.locator(".warning")).to_have_text([re.compile("odd was ignored")])
    user.set("Max tokens", "5")
    for is_another_tab in (False, True):  # Another tab has no probabilities for the earlier parts.
        user = user.new_tab() if is_another_tab else user
        user.button("Continue").click()
        shown = user.reply()
        *_, cut, whole = stored_turns(server)
        assert cut["finish_reason"] == ("length" if is_another_tab else "aborted")
        assert whole["reply"]["content"][:-5] == cut["reply"]["content"]
        expect(shown).to_have_text(whole["reply"]["content"], use_inner_text=True)
        expect(user.turns).to_have_count(1)
        expect(user.button("Next branch")).to_have_count(0)
        count = whole["total_tokens"] - whole["prompt_tokens"]
        expect(user.last.locator(".figures")).to_contain_text(f"Reached its limit · {count} tokens")
        expect(user.last.locator(".warning")).to_have_text([re.compile("odd was ignored")])
        user.button("Tokens").click()
        assert user.page.get_by_role("listbox").text_content() == whole["reply"]["content"]
    expect(user.page.get_by_role("option", name="did not reach this page")).to_have_count(2)


def test_a_reply_that_filled_the_context_says_why_it_cannot_continue(start_server, two_models, visit):
    user = visit(start_server(*two_models, "--context", 64))
    user.set("More request fields", ENDLESS)
    shown = user.say("Go on").text_content()
    user.button("Continue").click()
    expect(user.last.get_by_role("alert")).to_contain_text("This chat fills the model's context")
    expect(user.turns.first.locator(".reply")).to_have_text(shown)


def test_a_double_click_or_enter_acts_once(user, server):
    page = user.page
    user.set("More request fields", ENDLESS)
    user.box.fill("One")
    user.double_click(user.button("Send"))
    expect(user.last.locator(".prose p")).to_be_visible()
    expect(user.button("Stop")).to_be_enabled()
    user.box.fill("Not yet")
    user.double_click(user.button("Stop"))
    user.reply()
    expect(user.box).to_have_value("Not yet")

    user.button("Edit").focus()
    page.evaluate("""() => {
        const press = () => document.activeElement.dispatchEvent(
            new KeyboardEvent("keydown", { key: "Enter", bubbles: true, cancelable: true }));
        press();
        document.activeElement.click();
        press();
    }""")  # Real key presses could come too far apart on a busy machine.
    user.button("Cancel").click()
    assert len(stored_turns(server)) == 1

    user.double_click(user.button("Fork"))
    expect(user.box).to_have_value("")
    expect(page.get_by_role("link", name="One (fork)")).to_be_visible()
    user.button("Fork").evaluate("(fork) => { fork.click(); fork.click() }")
    expect(page.get_by_role("link", name="One (fork 2)")).to_be_visible()
    assert sorted(session["title"] for session in sessions(server)) == ["One", "One (fork 2)", "One (fork)"]


def test_another_model_takes_the_chat_over(user, server):
    notes = user.page.locator("#composer-notes")
    choose(user, "vision-model")
    attach(user, {"a.png": png()})
    expect(user.button("Remove a.png")).to_be_visible()
    user.script("Yes", max_tokens=1)
    user.say("One")
    choose(user, "text-model")
    user.script("No")
    user.button("Continue").click()
    user.reply()
    expect(notes).to_contain_text("text-model will read this chat")
    user.say("Two")
    expect(texts(user)).to_have_text(["One", "Yes", "Two", "No"])
    expect(user.last.locator(".warning")).to_contain_text("images of earlier turns were left out")
    expect(notes).to_be_empty()
    attach(user, {"b.png": png()})
    expect(notice(user)).to_contain_text("text-model takes no images")
    choose(user, "vision-model")
    expect(user.page.get_by_text("text-model takes no images")).to_have_count(0)
    user.button("Regenerate", user.last).click()
    user.reply()
    expect(user.last.locator(".warning")).to_have_count(0)
    turns = stored_turns(server)
    assert [turn["model"] for turn in turns] == ["vision-model", "vision-model", "text-model", "vision-model"]
    assert turns[1]["tokenizer"] != turns[2]["tokenizer"]

    choose(user, "text-model")
    expect(notes).to_contain_text("it gets a note in place of each")
    user.button("Regenerate", user.turns.first).click()
    expect(user.last.get_by_role("alert")).to_contain_text("text-model takes no images. Remove them")
    user.button("Edit", user.last).click()
    user.button("Remove image 1").click()
    attach(user, {"a.txt": b"teal"}, edit_form(user))
    expect(user.button("Remove a.txt")).to_be_visible()
    user.button("Send as a new branch").click()
    user.reply()
    assert stored_turns(server)[-1]["messages"][0]["content"] == "Attached file: a.txt\n```\nteal\n```\n\nOne"


def test_a_chat_deleted_in_another_tab_says_so_and_keeps_the_text(user):
    user.say("One")
    other = user.new_tab()
    user.box.fill("Unsent")
    other.page.once("dialog", lambda dialog: dialog.accept())
    other.button("Delete One").click()
    expect(notice(user)).to_contain_text("This chat was deleted elsewhere")
    expect(user.turns).to_have_count(0)
    expect(user.box).to_have_value("Unsent")
    expect(notice(other)).to_be_empty()
    user.say("Unsent")
    expect(notice(user)).to_be_empty()


def test_a_message_to_a_chat_that_a_program_deleted_is_kept(user, server):
    user.say("One")
    user.button("Edit").click()
    user.page.keyboard.type(" more")
    server.http.delete(f"/v1/sessions/{sessions(server)[0]['id']}").raise_for_status()
    user.start("Two")
    expect(notice(user)).to_contain_text("This chat was deleted elsewhere")
    expect(user.box).to_have_value("One more\n\nTwo")
    user.button("Dismiss").click()
    user.page.goto(f"{server.url}/#nonsense")
    expect(notice(user)).to_contain_text("This chat was deleted elsewhere, or")
    expect(user.page.get_by_text("Start a chat")).to_be_visible()


def test_a_chats_unsent_text_is_deleted_only_when_the_user_deletes_the_chat(user, server):
    user.say("One")
    user.box.fill("Unsent")
    attach(user, {"a.txt": b"secret"})
    wait_until(lambda: len(saved_items(user)) == 2)
    user.page.get_by_role("link", name="New chat").click()
    # To the page, this is the same as a restart with another STOKER_HOME.
    server.http.delete(f"/v1/sessions/{sessions(server)[0]['id']}").raise_for_status()
    user.page.reload()
    expect(notice(user)).to_contain_text("no longer on the server")
    expect(user.box).to_have_value("Unsent")
    user.say("Two")
    assert "secret" in stored_turns(server)[0]["messages"][0]["content"]

    user.box.fill("Unsent")
    attach(user, {"a.txt": b"secret"})
    wait_until(lambda: len(saved_items(user)) == 2 and user.button("Remove a.txt").is_visible())
    user.page.once("dialog", lambda dialog: dialog.accept())
    user.button("Delete Two").click()
    wait_until(lambda: saved_items(user) == [])
    expect(notice(user)).to_be_empty()


def test_turns_that_a_program_added_appear_on_focus(user, server):
    user.say("One")
    user.button("Tokens").click()
    body = {"model": "text-model", "messages": [{"role": "user", "content": "Two"}], "choice": ["No"]}
    server.post("/v1/chat/completions", session={"id": sessions(server)[0]["id"]}, **body).raise_for_status()
    user.page.evaluate("dispatchEvent(new Event('focus'))")
    expect(texts(user)).to_have_text(["One", "Two", "No"])
    expect(user.page.get_by_role("listbox")).to_be_focused()


def test_one_keys_drafts_are_not_shown_to_another(start_server, two_models, visit, tmp_path):
    config = tmp_path / "stoker.toml"
    config.write_text('[keys.ada]\nkey = "ada-secret-0123456789"\n[keys.bob]\nkey = "bob-secret-0123456789"\n')
    server = start_server(two_models[3].parent / "text-model", "--config", config, *two_models[4:])
    with closing(Clients(server.url, "ada-secret-0123456789")) as client:
        chat = client.post("/v1/sessions", title="One").json()["id"]
    user = visit(server)

    def lose_key():
        user.page.evaluate("sessionStorage.clear(); dispatchEvent(new Event('focus'))")

    def return_as(name):
        user.page.evaluate("sessionStorage.clear()")
        user.page.reload()
        user.enter_key(f"{name}-secret-0123456789")

    user.enter_key("ada-secret-0123456789")
    user.box.fill("For a new chat")
    lose_key()
    user.page.get_by_label("API key", exact=True).fill("wrong")
    user.button("Connect").click()
    expect(user.page.get_by_text("The server refused that key")).to_be_visible()
    expect(user.page.locator("#message")).to_have_value("For a new chat")
    user.enter_key("ada-secret-0123456789")
    user.page.get_by_role("link", name="One").click()
    expect(user.box).to_have_value("")
    user.box.fill("For the first")
    return_as("bob")
    expect(notice(user)).to_contain_text("another server or API key")
    expect(user.box).to_have_value("")
    return_as("ada")
    expect(user.box).to_have_value("For a new chat")
    user.page.goto(f"{server.url}/#{chat}")
    expect(user.box).to_have_value("For the first")
    lose_key()  # What is in view stays, even if the next key cannot open its chat.
    user.enter_key("bob-secret-0123456789")
    expect(notice(user)).to_contain_text("another server or API key")
    expect(user.box).to_have_value("For the first")


def test_the_page_says_when_the_browsers_storage_is_full_or_blocked(user):
    user.page.evaluate("""() => {
        for (let size = 2 ** 22; size >= 1; size /= 2) try { localStorage[`filler${size}`] = "x".repeat(size) } catch {}
    }""")
    user.box.fill("Unsaved " * 20)
    expect(notice(user)).to_contain_text("storage is full")
    assert asks_before_closing(user)
    user.box.press("Enter")
    user.reply()
    expect(texts(user)).to_have_text(["Unsaved " * 20, "Yes"])
    expect(notice(user)).to_be_empty()
    assert not asks_before_closing(user)

    user.device.tolerate("Site data is blocked")
    user.page.add_init_script("""for (const name of ["localStorage", "sessionStorage"]) {
        Object.defineProperty(window, name, { get() { throw new Error("Site data is blocked") } });
    }""")
    user.page.reload()
    expect(notice(user)).to_contain_text("the browser blocks its storage")


def test_on_a_phone_enter_adds_a_line(phone_user, server):
    expect(phone_user.page.locator("#keys")).to_have_text("Enter adds a line")
    phone_user.box.press_sequentially("a\n\nb")
    phone_user.button("Send").click()
    phone_user.reply()
    assert stored_turns(server)[0]["messages"][0]["content"] == "a\n\nb"


def test_loading_a_model_shows_progress(user, server):
    server.post("/v1/models/unload", model="vision-model").raise_for_status()
    choose(user, "vision-model")
    progress, running = user.page.get_by_role("progressbar", name="Loading vision-model"), server.engines
    user.start("One")
    with suspended(wait_until(lambda: [engine for engine in server.engines if engine not in running])):
        expect(progress).to_be_visible()
    user.reply()
    expect(progress).to_have_count(0)
