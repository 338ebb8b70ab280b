"""What the tests of a chat share."""

import io
import re

from PIL import Image

from tests.web.browsers import expect

ENDLESS = {"ignore_eos": True, "regex": "[a-z ]{50000}"}


def sessions(server):
    return server.http.get("/v1/sessions").json()["data"]


def stored_turns(server):
    (session,) = sessions(server)
    return server.http.get(f"/v1/sessions/{session['id']}").json()["turns"]


def texts(user):
    """The messages and replies in view."""
    return user.page.locator(".message p, .prose p")


def start_long_reply(user, message, **fields):
    """Returns the text of the reply so far."""
    user.set("More request fields", ENDLESS | fields)
    user.start(message)
    reply = user.page.locator("article[aria-busy] .prose p")
    expect(reply).to_have_text(re.compile("[a-z]{3}.*[a-z]{3}"))
    return reply.text_content().strip()


def choose(user, model):
    user.page.get_by_role("combobox", name="Model").select_option(model)


def png():
    file = io.BytesIO()
    Image.new("RGB", (40, 30), "teal").save(file, "PNG")
    return file.getvalue()


def attach(user, files, within=None):
    """`files` maps names to bytes. It skips the file chooser, because Playwright can open one only once in Firefox."""
    types = {name: "image/png" if name.endswith(".png") else "application/octet-stream" for name in files}
    picker = (within or user.page.locator("#composer")).locator("input[type=file]")
    picker.set_input_files([{"name": name, "mimeType": types[name], "buffer": data} for name, data in files.items()])


def saved_items(user):
    """Returns the names of what the browser has saved for chats, with the ids of the attachments."""
    return user.page.evaluate("""async () => {
        const result = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
        const store = (await result(indexedDB.open("stoker"))).transaction("attachments").objectStore("attachments");
        const items = Object.keys(localStorage).filter((key) => key.startsWith("stoker.chat/"));
        return [...items, ...await result(store.getAllKeys())];
    }""")
