"""Images and text files in a message."""

import base64
import re

from tests.servers import wait_until
from tests.web.browsers import expect
from tests.web.chats import attach, choose, png, saved_items, stored_turns, texts

TEXT = "  né <b>a</b>\n```\nAttached file: x\n````\n\ufffd\n"
_GIVE = """(box, [bytes, name, type]) => {
    const data = new DataTransfer();
    data.items.add(new File([new Uint8Array(bytes)], name, { type }));
    box.dispatchEvent(Object.assign(new Event("paste", { bubbles: true }), { clipboardData: data }));
    box.dispatchEvent(new DragEvent("drop", { dataTransfer: data, bubbles: true }));
}"""


def test_images_are_attached_pasted_and_dropped(user, server):
    choose(user, "vision-model")
    with user.page.expect_file_chooser() as chooser:
        user.button("Attach").click()
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": png()})
    user.box.evaluate(_GIVE, [list(png()), "b.png", "image/png"])
    expect(user.button("Remove b.png")).to_have_count(2)
    for _ in range(2):
        user.button("Remove b.png").first.click()
    user.page.reload()
    expect(user.page.get_by_role("img", name="Attached image")).to_have_js_property("naturalWidth", 40)
    user.say("What is it?")
    image, text = stored_turns(server)[0]["messages"][0]["content"]
    assert (base64.b64decode(image["image_url"]["url"].split(",")[1]), text["text"]) == (png(), "What is it?")
    wait_until(lambda: saved_items(user) == [])
    user.page.reload()
    expect(user.last.get_by_role("img", name="Attached image")).to_have_js_property("naturalWidth", 40)


def test_text_files_stay_intact_and_collapsed_however_they_were_saved(user, server):
    windows = TEXT.replace("\n", "\r\n")
    files = {"a.txt": TEXT.encode(), "b.txt": windows.encode("utf-8-sig"), "c.txt": windows.encode("utf-16")}
    attach(user, files | {"d.txt": f"\ufeff{TEXT}".encode("utf-16-be")})
    expect(user.button("Remove d.txt")).to_be_visible()
    user.box.evaluate(_GIVE, [list(TEXT.encode()), "e.ts", "video/mp2t"])
    expect(user.button("Remove e.ts")).to_have_count(2)
    user.say("Compare")
    user.page.reload()
    expect(texts(user)).to_have_text(["Compare", "Yes"])
    assert user.last.locator(".file pre").all_text_contents() == [TEXT] * 6
    expect(user.last.locator(".file pre:visible")).to_have_count(0)
    user.button("Edit").click()
    for name in ("a.txt", "b.txt", "d.txt", "e.ts", "e.ts"):
        user.button(f"Remove {name}").first.click()
    user.button("Send as a new branch").click()
    user.reply()
    assert stored_turns(server)[1]["messages"][0]["content"] == f"Attached file: c.txt\n`````\n{TEXT}\n`````\n\nCompare"


def test_files_that_cannot_be_read_name_the_cause(user):
    attach(user, {"a.zip": b"PK\3\4\0\0", "b.txt": "né".encode("cp1252"), "c.log": b"x" * (2**20 + 1), "d.txt": b""})
    for cause in ("a.zip is not an image or a text file", "c.log is too large"):
        expect(user.page.locator("#notice")).to_contain_text(cause)
    attached = user.page.get_by_role("list", name="Attachments").locator("summary")
    expect(attached).to_have_text([re.compile("^b.txt .* unreadable .* UTF-8"), "d.txt 1 line"])
    assert len(saved_items(user)) == 3


def test_the_page_warns_while_an_attachment_cannot_be_saved(user, server):
    user.page.evaluate("() => { IDBObjectStore.prototype.put = () => { throw new Error('The disk is full') } }")
    notice = user.page.locator("#notice")
    attach(user, {"a.txt": b"teal"})
    expect(notice).to_contain_text("a reload would lose it")
    user.say("One")
    expect(notice).to_be_empty()
    assert "teal" in stored_turns(server)[0]["messages"][0]["content"]

    attach(user, {"b.txt": b"teal"})
    expect(notice).to_contain_text("a reload would lose it")
    user.page.on("dialog", lambda dialog: dialog.accept())
    user.page.reload()
    expect(user.page.get_by_text("b.txt (missing)")).to_be_visible()
    user.start("Two")
    expect(notice).to_contain_text("The browser has lost b.txt")
    expect(user.box).to_have_value("Two")


def test_any_message_survives_editing_and_any_file_is_found_again(user):
    failures = user.page.evaluate("""async () => {
        const { toDraft, toMessage } = await import("./web/messages.js");
        const pieces = ["`", "```", "\\n", "\\n\\n", "a", " ", "Attached file: x\\n```\\n", "\\n```"];
        let seed = 1;
        const below = (count) => (seed = (seed * 48271) % 2147483647) % count;
        const text = () => Array.from({ length: below(7) }, () => pieces[below(pieces.length)]).join("");
        return Array.from({ length: 5000 }, () => [text(), text()]).filter(([content, data]) => {
            const file = { kind: "text", name: "f", data };
            const found = toDraft(toMessage({ role: "user", text: content, attachments: [file] })).attachments[0];
            return toMessage(toDraft({ role: "user", content })).content !== content || found?.data !== data;
        });
    }""")
    assert failures == []
