"""The page in each browser, against a real server."""

import math
import re

import pytest

from tests.api.tools import PICK
from tests.servers import slow_engines
from tests.web.browsers import expect
from tests.web.chats import ENDLESS, stored_turns


def test_the_key_is_asked_for_until_it_is_right(anonymous, server):
    page, field = anonymous.page, anonymous.page.get_by_label("API key", exact=True)
    field.fill("wrong")
    field.press("Enter")
    expect(page.get_by_text("The server refused that key")).to_be_visible()
    field.fill(server.key)
    field.press("Enter")
    expect(page.get_by_role("option")).to_have_text(["text-model", "vision-model"])
    page.reload()
    expect(page.get_by_role("option")).to_have_text(["text-model", "vision-model"])
    expect(field).to_be_hidden()


@pytest.mark.slow
def test_a_long_prefill_shows_its_progress(user, server):
    user.say("One")  # This starts the engine.
    progress = user.page.get_by_role("progressbar", name=re.compile(r"^Prefill: \d+ of 300\d\d tokens$"))
    with slow_engines():  # The page hides the progress of a short prefill.
        user.start("a" * 30_000)
        expect(progress).to_be_visible()
    expect(user.reply()).to_have_text("Yes", use_inner_text=True)
    expect(progress).to_have_count(0)


def test_settings_are_checked_and_reach_the_model_and_stats_follow_the_reply(user, server):
    def at_other_priorities():
        name = "first_token_seconds_count"
        return server.metric(name) - server.metric(name, priority="interactive")

    before = at_other_priorities()
    user.set("Tools", "[")
    user.start("Hello")
    expect(user.page.get_by_role("alert")).to_contain_text("Tools, as JSON:")
    expect(user.box).to_have_value("Hello")
    user.set("Tools", "")
    expect(user.page.locator("#notice")).to_be_empty()

    user.set("System prompt", "Be brief. " * 10)
    user.set("Temperature", "0.25")
    user.page.reload()
    expect(user.page.get_by_role("option", name="text-model")).to_be_attached()
    user.say("One")
    expect(user.say("Two")).to_have_text("Yes", use_inner_text=True)
    first, second = stored_turns(server)
    assert [message["role"] for message in first["messages"] + second["messages"]] == ["system", "user", "user"]
    assert (second["parent"], second["sampling"]["temperature"]) == (first["rid"], 0.25)
    assert second["sampling"]["min_p"] == 0.05
    figures = rf"3 tokens.* first after .* [1-9]\d* of {second['prompt_tokens']} cached"
    expect(user.last.locator(".figures")).to_have_text(re.compile(figures))
    assert at_other_priorities() == before


def test_html_stays_text(user, server):
    html = f"<img src={server.url}/x onerror=alert(1)><script>alert(1)</script> [a](javascript:alert(1)) [b](/v1)"
    user.script(f"{html}\n\n![cat]({server.url}/cat.png)\n```<b>\n</pre><b>", **{"<b>odd</b>": 1})
    reply = user.say("<b>Hello</b>")
    expect(reply).to_contain_text(html)
    expect(user.last.get_by_text(re.compile("^Warning: .*<b>odd</b>"))).to_be_visible()
    expect(user.page.get_by_role("link", name="<b>Hello</b>")).to_be_visible()
    assert reply.get_by_role("link").all_text_contents() == [f"{server.url}/x", "Image: cat"]
    user.button("Tokens").click()
    assert user.page.locator("main img, body script, b").count() == 0
    parse = "() => { try { document.createElement('p').innerHTML = '<b>' } catch (error) { return error.name } }"
    user.device.tolerate("TrustedHTML", "require-trusted-types-for")
    assert user.page.evaluate(parse) == "TypeError"


def test_reasoning_is_collapsed(user, server):
    user.script("Answer", thinking_budget=12, logit_bias={str(token): 50 for token in range(67, 93)})
    user.page.get_by_label("Reasoning").select_option("On")
    reply = user.say("Think")
    thought = reply.get_by_text(stored_turns(server)[0]["reply"]["reasoning_content"].strip())
    expect(thought).to_be_hidden()
    expect(reply.get_by_text("Answer")).to_be_visible()
    reply.get_by_text("Reasoning").click()
    expect(thought).to_be_visible()


def test_a_tool_call_is_shown_and_answered(user, server):
    user.set("Tools", [PICK["function"]])
    user.set("More request fields", {"tool_choice": "required", "parallel_tool_calls": False})
    expect(user.say("Pick a bird")).to_contain_text(re.compile(r'Calls pick.*"bird": "(owl|heron)"', re.DOTALL))
    result = user.page.get_by_label("Result of pick")
    expect(result).to_be_focused()
    user.script("Done", tool_choice="none")
    result.fill("It flew away")
    user.page.reload()
    expect(result).to_have_value("It flew away")
    result.press("Enter")
    expect(user.reply()).to_contain_text("Done")
    called, answered = stored_turns(server)
    (call,) = called["reply"]["tool_calls"]
    assert answered["messages"] == [{"role": "tool", "tool_call_id": call["id"], "content": "It flew away"}]


def test_branches_forks_and_deletion(user, server):
    page, texts = user.page, user.page.locator(".message p, .prose p")
    user.say("One")
    user.say("Two")
    user.script("No")
    user.button("Regenerate", user.last).click()
    user.reply()
    expect(texts).to_have_text(["One", "Yes", "Two", "No"])
    user.button("Edit", user.turns.first).click()
    page.keyboard.type(" more")
    page.keyboard.press("Enter")
    user.reply()
    expect(texts).to_have_text(["One more", "No"])
    turns = stored_turns(server)
    assert [turn["parent"] for turn in turns] == [None, turns[0]["rid"], turns[0]["rid"], None]

    user.button("Previous branch").click()
    user.button("Previous branch", user.last).click()
    page.reload()
    expect(texts).to_have_text(["One", "Yes", "Two", "Yes"])
    expect(page.get_by_role("group", name="Branches")).to_contain_text(["1 / 2", "1 / 2"])

    user.button("Fork", user.turns.first).click()
    expect(texts).to_have_text(["One", "Yes"])
    page.get_by_role("link", name="One").filter(has_not_text="fork").click()
    expect(texts).to_have_text(["One more", "No"])
    page.once("dialog", lambda dialog: dialog.accept())
    user.button("Delete One").click()
    expect(page.get_by_role("navigation").get_by_role("listitem")).to_have_text([re.compile("^One.*fork")])
    expect(user.turns).to_have_count(0)
    assert len(stored_turns(server)) == 1


def test_the_token_view_shows_the_models_own_probabilities(user, server):
    user.script("né!")
    user.say("Hi")
    messages = [{"role": "user", "content": "Hi"}]
    fields = {"model": "text-model", "messages": messages, "choice": ["né!"], "logprobs": True, "top_logprobs": 5}
    entry = server.post("/v1/chat/completions", **fields).json()["choices"][0]["logprobs"]["content"][3]
    figures = user.last.locator(".figures").text_content()
    user.page.reload()
    expect(user.last.locator(".figures")).to_have_text(figures)
    user.button("Tokens").click()
    expect(user.page.get_by_role("listbox")).to_contain_text("né!")
    for key in ("End", "ArrowLeft", "ArrowRight"):
        user.page.keyboard.press(key)
    expect(user.last.get_by_role("option", selected=True)).to_have_text("!")
    alternatives = user.page.get_by_role("table", name="Alternatives")
    expect(alternatives.locator("[aria-current] th")).to_have_text("!")
    shown = [float(text.strip("<%")) for text in alternatives.get_by_role("cell").all_inner_texts()]
    assert shown[:5] == pytest.approx([100 * math.exp(one["logprob"]) for one in entry["top_logprobs"]], abs=0.1)
    user.last.get_by_role("option").first.hover()
    expect(alternatives.locator("[aria-current] th")).to_have_text("n")


def test_the_charts_follow_the_server(user):
    def value(title):
        return user.page.get_by_role("figure", name=title).get_by_role("definition").first

    user.set("More request fields", {"regex": "(abcdefgh){5000}"})
    with user.page.expect_response("**/metrics"):
        user.button("Activity").click()
    user.start("Repeat")
    expect(value("Queue")).to_have_text("1")
    for title in ("Tokens per second", "Time to first token", "Draft acceptance"):
        expect(value(title)).to_have_text(re.compile("[1-9]"))
    user.box.press("Escape")
    expect(value("Queue")).to_have_text("0")
    for title in ("Cache use", "Cache hits"):
        expect(value(title)).to_have_text(re.compile(r"\d%"))


def test_the_page_works_with_only_the_keyboard(user):
    page, keyboard = user.page, user.page.keyboard
    user.set("More request fields", ENDLESS)
    page.reload()
    expect(page.get_by_text("Start a chat")).to_be_visible()
    for key in ("a", "Shift+Enter", "b", "Enter"):
        keyboard.press(key)
    expect(user.last.locator(".prose p")).to_be_visible()
    keyboard.press("Escape")
    user.reply()
    assert user.last.locator(".message p").text_content() == "a\nb"
    expect(page.get_by_role("link", name="a b")).to_be_visible()
    reached = []
    for _ in range(20):
        keyboard.press("Shift+Tab")
        reached.append(page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent"))
    assert {"Fork", "Continue", "Regenerate", "Tokens", "Edit", "Delete a b", "New chat", "Settings"} <= set(reached)
    user.button("Settings").press("Enter")
    assert not re.search(
        r"- (button|textbox|combobox|spinbutton|link)(:|$)", page.locator("body").aria_snapshot(), re.M
    )


def test_a_phone_needs_no_sideways_scrolling(user):
    page = user.page
    user.script(f"{'w' * 90}\n```\n{'c' * 90}\n```\n|{'a' * 60}|b|\n|-|-|")
    page.set_viewport_size({"width": 340, "height": 640})
    expect(page.get_by_role("navigation")).to_be_hidden()
    user.say("x" * 90)
    overflow = "['html', '#scroller', '.panel'].flatMap(s => [...document.querySelectorAll(s)])"
    overflow += ".filter(node => node.scrollWidth > node.clientWidth).map(node => node.id)"
    for name in ("Tokens", "Tokens", "Settings", "Activity", "Chats"):
        user.button(name).click()
        assert page.evaluate(overflow) == []
    expect(user.box).to_be_hidden()
    page.get_by_role("link", name="New chat").click()
    expect(user.box).to_be_in_viewport()


def test_the_theme_follows_the_system_unless_it_is_set(user, visit, server):
    expect(user.page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    user = visit(server, server.key, dark=True)
    body = user.page.locator("body")
    expect(body).not_to_have_css("background-color", "rgb(255, 255, 255)")
    user.button("Settings").click()
    user.page.get_by_label("Theme").select_option("Light")
    expect(body).to_have_css("background-color", "rgb(255, 255, 255)")
