"""The charts, when they are out of view and when the server restarts."""

import re

from tests.web.browsers import expect


def value(user, title):
    return user.page.get_by_role("figure", name=title).get_by_role("definition").first


def scraped(user):
    """Waits until the page has read the metrics, which the charts show even while they are hidden."""
    expect(user.page.locator("[aria-label='Queue by priority'] dd").first).to_have_text("0")


def test_a_reply_that_ended_behind_the_closed_panel_is_shown(phone_user):
    scraped(phone_user)
    phone_user.box.fill("One")
    phone_user.button("Send").click()
    expect(phone_user.last.locator(".figures")).to_contain_text("tokens")
    phone_user.button("Activity").click()
    expect(value(phone_user, "Time to first token")).to_have_text(re.compile(r"\d m?s"))
    expect(value(phone_user, "Cache hits")).to_have_text(re.compile(r"\d%"))
    path = phone_user.page.get_by_role("figure", name="Tokens per second").locator(".line").get_attribute("d")
    assert min(map(float, re.findall(r",([\d.]+)", path))) < 100  # The axis is at 100.


def test_the_charts_show_an_outage_and_the_first_reply_after_it(start_server, two_models, visit):
    server = start_server(*two_models)
    user = visit(server)
    user.device.tolerate_outage()
    panel = user.page.get_by_role("complementary", name="Activity")
    scraped(user)
    server.stop()
    expect(panel).to_contain_text("The server cannot be reached")
    expect(value(user, "Queue")).to_have_text("\N{EN DASH}")

    user.button("Activity").click()
    server.start()
    server.post("/v1/completions", model="text-model", prompt="a", max_tokens=1).raise_for_status()
    user.button("Activity").click()
    expect(value(user, "Queue")).to_have_text("0")
    expect(value(user, "Cache hits")).to_have_text("0%")
    expect(panel).not_to_contain_text("cannot be reached")
