"""Starts the Chromium on PATH headless, and operates the page as a user would."""

import json
import shutil
from contextlib import contextmanager

from tests.extras import lacking, need

TIMEOUT_MS = 60_000
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def launched():
    need("playwright", "browser")
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        lacking("chromium is not on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[*_OFFLINE, "--disable-gpu"])
        yield browser
        browser.close()


def expect(actual):
    from playwright.sync_api import expect

    return expect(actual)


class User:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_role("textbox", name="Message", exact=True)
        self.turns = page.get_by_role("article")
        self.last = self.turns.last

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def set(self, label, value):
        if self.page.get_by_role("complementary", name="Settings").is_hidden():
            self.button("Settings").click()
        self.page.get_by_label(label).fill(value if isinstance(value, str) else json.dumps(value))

    def script(self, text, **fields):
        """Constrains the model's next replies to this text."""
        self.set("More request fields", {"choice": [text], **fields})

    def start(self, message):
        self.box.fill(message)
        self.box.press("Enter")

    def say(self, message):
        self.start(message)
        return self.reply()

    def reply(self):
        expect(self.button("Send")).to_be_visible()
        assert self.page.locator(".failure").all_inner_texts() == []
        return self.last.locator(".reply")
