"""Renaming, deleting, searching and exporting in the list of chats. Chats are written straight to the store."""

import json
import random
import re

import pytest
from markdown_it import MarkdownIt

from stoker.sessions.store import new_id
from tests.servers import user as asked
from tests.servers import wait_until
from tests.sessions.files import flip
from tests.sessions.turns import open_in, say
from tests.web.browsers import expect


def store_of(server):
    return open_in(server.log_file.parent / "home" / "data" / "sessions")


@pytest.fixture
def store(server, no_chats):
    return store_of(server)


def add(store, session, question, answer="Yes", **fields):
    fields = {"messages": asked(question), "reply": {"role": "assistant", "content": answer}, "chat": {}} | fields
    return say(store, session, None, **fields)


def chat(store, title, question="Hello", **fields):
    add(store, session := store.create(title).id, question, **fields)
    return session


def titles(user):
    return user.page.locator("#chat-list a > :first-child")


def choose(user, title, action):
    user.button(f"Rename or export {title}").click()
    user.button(action).click()


def start_rename(user, title, typed):
    choose(user, title, "Rename")
    user.page.keyboard.insert_text(typed)
    return user.page.get_by_role("textbox", name="Title")


def delete(user, button, accept=True):
    """Returns the question that the page asked."""
    with user.page.expect_event("dialog") as dialog:
        user.page.once("dialog", lambda dialog: dialog.accept() if accept else dialog.dismiss())
        button.click()
    return dialog.value.message


def test_the_list_names_chats_without_downloading_them(user, store):
    for index in range(20):
        store.create(f"Chat {index}")
        store.create()
    chat(store, None, "<b>First</b>\nmessage")
    addresses = []
    user.page.on("request", lambda request: addresses.append(request.url))
    user.return_to_window()
    expect(titles(user).first).to_have_text("<b>First</b> message")
    expect(titles(user)).to_have_count(20)
    user.button("Show older").click()
    expect(titles(user)).to_have_count(21)
    expect(user.button("Show older")).to_be_hidden()
    assert not [address for address in addresses if "/v1/sessions/" in address]


def test_renaming_by_enter_escape_and_leaving(user, store):
    old, new = chat(store, "Old"), chat(store, "New")
    user.return_to_window()
    keyboard = user.page.keyboard
    user.button("Rename or export Old").focus()
    for key in ("Space", "Tab", "Tab", "Enter", "A", "Enter"):
        keyboard.press(key)
    expect(titles(user)).to_have_text(["New", "A"])
    expect(user.page.locator(f"a[href='#{old}']")).to_be_focused()

    start_rename(user, "A", "Dropped").press("Escape")
    start_rename(user, "New", "<i>🦉</i>")
    user.page.locator(f"a[href='#{old}']").click()
    expect(titles(user)).to_have_text(["<i>🦉</i>", "A"])
    expect(user.turns).to_have_count(1)
    assert [(info.id, info.title) for info in store.recent()] == [(new, "<i>🦉</i>"), (old, "A")]

    box = start_rename(user, "A", "x" * 201)
    box.press("Enter")
    expect(user.page.get_by_text("this one has 201")).to_be_visible()
    box.fill("")
    box.press("Enter")
    expect(titles(user)).to_have_text(["<i>🦉</i>", "Hello"])


def test_a_typed_title_survives_a_refresh_and_a_deletion(user, store):
    first, _ = chat(store, "First"), chat(store, "Second")
    user.return_to_window()
    box = start_rename(user, "First", "Half")
    add(store, first, "Moves it up")
    chat(store, "Third")
    user.return_to_window()
    expect(titles(user)).to_have_text(["Third", "First", "Second"])
    user.page.keyboard.type(" done")
    assert store.info(first).title == "First"

    store.delete(first)
    user.return_to_window()
    expect(titles(user)).to_have_text(["First", "Third", "Second"])
    box.press("Enter")
    expect(user.page.locator("#chat-list").get_by_text("This chat has been deleted")).to_be_visible()
    expect(box).to_have_value("Half done")
    box.press("Escape")
    expect(titles(user)).to_have_text(["Third", "Second"])


def test_the_list_and_a_typed_title_outlast_the_server(start_server, two_models, visit):
    server = start_server(*two_models)
    session = chat(store := store_of(server), "Before")
    user = visit(server)
    user.device.tolerate_outage()
    box = start_rename(user, "Before", "After")
    server.stop()
    box.press("Enter")
    expect(user.page.locator("#chat-list").get_by_text("cannot be reached")).to_be_visible()
    user.return_to_window()
    expect(status := user.page.locator("#chat-status")).to_have_text("This list may be out of date.")
    chat(store, "Meanwhile")
    server.start()
    expect(titles(user)).to_have_text(["Meanwhile", "Before"])
    expect(status).to_be_empty()
    box.press("Enter")
    expect(titles(user)).to_have_text(["Meanwhile", "After"])
    assert store.info(session).title == "After"


def test_a_phone_can_rename_and_cancel(phone_user, store):
    user = phone_user
    chat(store, long := "w" * 200)
    user.button("Chats").click()
    user.return_to_window()
    start_rename(user, long, "Dropped")
    assert user.page.evaluate("[chats.scrollWidth - chats.clientWidth, chats.clientWidth]") == [0, 360]
    user.button("Cancel renaming").click()
    start_rename(user, long, "Short")
    user.button("Save title").click()
    expect(titles(user)).to_have_text(["Short"])


def test_deleting_tells_a_fork_from_its_source_and_reaches_other_tabs(user, store):
    source = chat(store, "Same", "Shared")
    add(store, fork := store.fork(source, title="Same").id, "Only in the fork")
    other = user.new_tab()
    expect(titles(other)).to_have_count(2)
    user.page.bring_to_front()
    user.return_to_window()
    buttons = user.button("Delete Same")
    expect(buttons).to_have_count(2)
    assert re.match("Delete “Same”.*“Shared”", delete(user, buttons.last, accept=False), re.S)
    assert re.match("Delete the fork “Same”.*“Only in the fork”", delete(user, buttons.first), re.S)
    for tab in (user, other):
        expect(tab.page.locator(f"a[href='#{fork}']")).to_have_count(0)
    assert [info.id for info in store.recent()] == [source]


def test_the_open_chat_is_closed_only_if_another_client_has_deleted_it(user, store):
    session = chat(store, "Open")
    user.return_to_window()
    titles(user).click()
    expect(user.turns).to_have_count(1)
    with user.page.expect_response(re.compile(f"after={session}")):
        user.page.get_by_role("searchbox").fill("absent")
    assert session in user.page.url
    store.delete(session)
    user.return_to_window()
    expect(user.page).not_to_have_url(re.compile(session))


# It ignores the page's cancellation, as an answer that has already arrived does.
HOLD_ANSWER = """(part) => {
  const original = fetch;
  window.fetch = async (path, options) => {
    if (!path.includes(part)) return original(path, options);
    const answer = await (await original(path, { ...options, signal: null })).json();
    await new Promise((resolve) => (window.release = resolve));
    return { ok: true, json: async () => answer };
  };
}"""


def test_a_search_shows_snippets_and_only_the_newest_answer(user, store, server):
    chat(store, "Birds", "Is a <b>ЖУРАВЛЬ</b> (crane) tall?")
    chat(store, "Trees", "Is an oak tall?")
    broken = chat(store, "Broken", secret := new_id("text"))
    flip(server.log_file.parent / "home" / "data" / "sessions", secret.encode())
    page = user.page
    search, status = page.get_by_role("searchbox"), page.locator("#chat-status")
    page.evaluate(HOLD_ANSWER, "q=oak")
    search.fill("oak")
    wait_until(lambda: page.evaluate("!!window.release"))
    search.fill("журавль</b> (")
    expect(page.locator(".snippet")).to_have_text(["Is a <b>ЖУРАВЛЬ</b> (crane) tall?"])
    expect(page.locator("#chat-list mark")).to_have_text("ЖУРАВЛЬ</b> (")
    page.evaluate("new Promise((resolve) => setTimeout(resolve, 0, release()))")
    assert titles(user).all_text_contents() == ["Birds"]

    search.fill("absent")
    expect(status).to_have_text("No chat matches. Damaged parts of chats were not searched.")
    search.fill("x" * 201)
    expect(status).to_contain_text("at most 200 characters")
    search.press("Escape")
    expect(titles(user)).to_have_text(["Broken", "Trees", "Birds"])
    user.device.tolerate("a status of 500")
    delete(user, user.button("Delete Broken"))
    expect(titles(user)).to_have_count(2)
    assert broken not in [info.id for info in store.recent()]


def test_a_search_goes_on_after_the_servers_budget(user, store):
    chat(store, "Found", "needle")
    stopped = {"data": [], "has_more": True, "last_id": chat(store, "Searched"), "damaged": []}
    user.page.route(re.compile("q=needle$"), lambda route: route.fulfill(json=stopped))
    with user.page.expect_request(re.compile(f"q=needle&after={stopped['last_id']}")):
        user.page.get_by_role("searchbox").fill("needle")
    expect(titles(user)).to_have_text(["Found"])


MARKDOWN = """# ../a\\_b: \\<c\\>?

## System

```text
Be brief.
```

## You

![Attached image](data:image/gif;base64,R0lG)

````text
  __init__.py
```
C:\\Users\\me
````

## Assistant (m)

**Reasoning**

```text
Hm
```

**Calls** look\\_up

```json
{
  "city": "Zürich"
}
```

## Tool result

```text
Sunny
```

## Assistant (m)

````markdown
**So:**
```py
cut
````

*This reply was cut short.*
"""


def test_exports(user, store, server):
    session = store.create(title := "../a_b: <c>?").id
    image = {"type": "image_url", "image_url": {"url": "data:image/gif;base64,R0lG"}}
    question = asked([image, {"type": "text", "text": "  __init__.py\n```\nC:\\Users\\me"}])
    call = {"id": "1", "type": "function", "function": {"name": "look_up", "arguments": {"city": "Zürich"}}}
    reply = {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [call]}
    first = add(store, session, None, messages=[{"role": "system", "content": "Be brief."}, *question], reply=reply)
    add(store, session, "The older branch")
    result = [{"role": "tool", "tool_call_id": "1", "content": "Sunny"}]
    add(store, session, None, "**So:**\n```py\ncut", messages=result, rid=first, finish_reason="length")
    user.return_to_window()

    name, content = user.download(lambda: choose(user, title, "Export as Markdown"))
    assert (name, content.decode()) == ("a_b c.md", MARKDOWN)
    store.rename(session, "NUL")
    user.return_to_window()
    name, content = user.download(lambda: choose(user, "NUL", "Export as JSON"))
    assert (name, content) == ("chat NUL.json", server.http.get(f"/v1/sessions/{session}").content)
    assert len(json.loads(content)["turns"]) == 3


def test_a_viewer_finds_no_html_or_image_in_an_export(user, store):
    ordinary = "**Use** a < b:\n\n1. This:\n   ```html\n   <img src=a>\n\n   ```\n\n```rs\nvec![1]\n```"
    lines = [
        "```",
        "```",
        "````",
        "~~~",
        "```a",
        "- a",
        "- ```",
        "> ```",
        "",
        "a",
        "`",
        "<img src=a>",
        "![a](b)",
        "<!--",
    ]
    pick = random.Random(0)
    replies = [
        "\n".join(pick.choice(["", "", "", " ", "  ", "    ", "\t"]) + line for line in pick.choices(lines, k=5))
        for _ in range(500)
    ]
    messages = [{"role": "assistant", "content": text} for text in [*replies, "a\u2028```\n<b>\n```", ordinary]]
    chat(store, title := "<b>![a](b)", messages=messages)
    user.return_to_window()
    exported = user.download(lambda: choose(user, title, "Export as Markdown"))[1].decode()
    assert all(text in exported for text in replies)
    assert f"## Assistant\n\n{ordinary}\n" in exported
    shown = MarkdownIt().render(exported)
    assert not re.search("<(img|!--|b>)", shown)
    assert shown.count("<h2>Assistant</h2>") == len(messages)


def test_a_match_opens_in_its_branch_which_is_then_exported(user, store):
    session = store.create("Branches").id
    first = add(store, session, "Start")
    add(store, session, "A needle")
    add(store, session, "After it")
    add(store, session, "The newest", rid=first)
    user.page.get_by_role("searchbox").fill("needle")
    user.page.locator(".snippet").click()
    expect(user.turns).to_contain_text(["Start", "A needle", "After it"])
    _, content = user.download(lambda: choose(user, "Branches", "Export as Markdown"))
    assert re.findall("```text\n(.*)", content.decode()) == ["Start", "A needle", "After it"]


def test_a_new_chat_is_listed_before_its_reply_begins(user):
    held = []
    user.page.route("**/v1/chat/completions", lambda route: held.append(route))
    user.start("A new\tchat")
    expect(user.page.locator("#chat-list a[aria-current=page]")).to_contain_text("A new chat")
    start_rename(user, "A new chat", "Renamed").press("Enter")
    expect(titles(user)).to_have_text(["Renamed"])
    wait_until(lambda: user.page.evaluate("true") and held)[0].continue_()  # Playwright hears of it only in a call.
    expect(user.reply().get_by_role("paragraph")).to_have_text("Yes")
    expect(titles(user)).to_have_text(["Renamed"])
