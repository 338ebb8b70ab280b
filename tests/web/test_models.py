"""The Models dialog and the view of an empty server, against a real server and a hub on loopback."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.adapters import linear_shapes, seeded_factors, write_peft
from tests.hub import Hub
from tests.servers import wait_until, write_long_model
from tests.web.browsers import expect

SUGGESTED = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_MACHINE = ("--memory", "1G", "--threads", 1)  # Only the first suggestion fits.
STALL_AT = 1 << 17
PART = re.compile(r"0\.[12] MiB of \d\.\d MiB")


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = write_long_model(tmp_path_factory.mktemp("pulled") / "owl")
    (folder / "chat_template.jinja").write_text("{% for one in messages %}{{ one.content }}\n{% endfor %}")
    return folder


@pytest.fixture
def hub(model_folder):
    with Hub() as hub:
        hub.add_folder(model_folder)
        hub.repositories.add(SUGGESTED)
        yield hub


def picker(user):
    return user.page.get_by_role("combobox", name="Model")


def open_models(user):
    user.button("Models").click()
    return user.page.get_by_role("dialog", name="Models")


def row(within, name):
    return within.locator(".entry").filter(has=within.page.get_by_text(name, exact=True))


def confirming(user, button, accept=True):
    """Presses the dialog's button, answers its question, and returns that."""
    asked = []
    user.page.once("dialog", lambda one: (asked.append(one.message), one.accept() if accept else one.dismiss()))
    user.button(button, user.page.get_by_role("dialog")).click()
    return asked[0]


def offered(server):
    return {model["id"]: model["status"] for model in server.http.get("/v1/models").json()["data"]}


def test_a_new_user_pulls_a_model_and_chats(start_server, visit, hub, tmp_path):
    server = start_server("--allow-downloads", *SMALL_MACHINE, environment=hub.environment(tmp_path))
    user = visit(server)
    user.device.tolerate_outage()  # The reload breaks the pull's connection.
    welcome = user.page.get_by_role("region", name="Get a model to start")
    expect(welcome.get_by_role("listitem")).to_have_text([re.compile("690.5 MiB to download · needs 541.7 MiB")])
    user.box.fill("Written while waiting")

    hub.stall_at = STALL_AT
    user.double_click(user.button(f"Pull {SUGGESTED}"))
    expect(welcome).to_contain_text(PART)
    expect(user.button(f"Cancel {SUGGESTED}")).to_be_focused()
    user.page.reload()
    expect(welcome).to_contain_text(re.compile(f"Stopped · {PART.pattern}"))
    user.button(f"Resume {SUGGESTED}").click()
    hub.released.set()
    expect(picker(user)).to_have_value(SUGGESTED)
    assert hub.starts[0] == 0 < min(hub.starts[1:], default=1)  # No byte was fetched twice.
    expect(welcome).to_be_hidden()
    expect(user.box).to_be_focused()
    expect(user.box).to_have_value("Written while waiting")
    user.script("Yes")
    expect(user.say("Hello")).to_have_text("Yes", use_inner_text=True)

    # The chat keeps its model when that is deleted, even though another is offered.
    server.ollama.pull("org/owl")
    dialog = open_models(user)
    expect(row(dialog, SUGGESTED)).to_contain_text("Loaded")
    expect(user.button(f"Pull {SUGGESTED}")).to_have_count(0)
    assert SUGGESTED in confirming(user, f"Delete {SUGGESTED}", accept=False)
    assert SUGGESTED in offered(server)
    confirming(user, f"Delete {SUGGESTED}")
    expect(user.button(f"Pull {SUGGESTED}")).to_be_visible()
    assert list(offered(server)) == ["org/owl"]
    user.page.keyboard.press("Escape")
    expect(picker(user).locator("option:checked")).to_have_text(f"Not offered: {SUGGESTED}")
    user.page.get_by_role("link", name="New chat").click()
    expect(picker(user)).to_have_value("org/owl")


def test_a_typed_name_is_pulled_by_keyboard(start_server, visit, hub, tmp_path):
    server = start_server("--allow-downloads", *SMALL_MACHINE, environment=hub.environment(tmp_path))
    user = visit(server)
    user.device.tolerate_outage()
    user.button("Pull a model by name").press("Enter")
    dialog, keyboard = user.page.get_by_role("dialog", name="Models"), user.page.keyboard
    field = dialog.get_by_role("textbox")
    keyboard.type("org/owls\n")
    expect(row(dialog, "org/owls")).to_contain_text("check its spelling")
    expect(field).to_have_value("org/owls")

    hub.stall_at = STALL_AT
    for key in ("Backspace", "Enter", "Enter"):
        keyboard.press(key)
    expect(row(dialog, "org/owl")).to_contain_text(PART)
    expect(row(dialog, "org/owls")).to_have_count(0)
    assert not re.search(r"- (button|textbox|progressbar)(:|$)", dialog.aria_snapshot(), re.MULTILINE)
    user.button("Cancel org/owl", dialog).click()
    expect(row(dialog, "org/owl")).to_contain_text("Stopped")
    assert hub.starts == [0]
    assert list(tmp_path.rglob("*.incomplete"))
    confirming(user, "Discard org/owl")
    expect(row(dialog, "org/owl")).to_have_count(0)
    assert not list(tmp_path.rglob("*.incomplete"))

    field.fill(" ollama run hf.co/org/owl ")
    field.press("Enter")
    expect(row(dialog, "hf.co/org/owl")).to_contain_text(PART)
    server.process.kill()
    expect(row(dialog, "hf.co/org/owl")).to_contain_text("The server cannot be reached")
    server.stop()
    server.start()
    expect(dialog).not_to_contain_text("cannot be reached")
    user.button("Resume hf.co/org/owl", dialog).click()
    keyboard.press("Escape")
    expect(user.button("Models")).to_have_attribute("title", re.compile(r"Pulling: [1-9]\d?%"))
    hub.released.set()
    expect(picker(user)).to_have_value("org/owl")
    open_models(user)
    expect(field).to_have_value("")


def test_without_the_flag_a_phone_shows_the_command(start_server, visit, hub, tmp_path):
    environment = hub.environment(tmp_path)
    user = visit(start_server(*SMALL_MACHINE, environment=environment), phone=True)
    welcome = user.page.get_by_role("region", name="Get a model to start")
    expect(welcome).to_contain_text("--allow-downloads")
    user.button(f"Copy stoker pull {SUGGESTED}").click()
    command = wait_until(user.clipboard).split()
    subprocess.run([sys.executable, "-m", *command], env=os.environ | environment, check=True, timeout=120)
    expect(picker(user)).to_have_value(SUGGESTED)

    user.page.set_viewport_size({"width": 320, "height": 640})
    dialog = open_models(user)
    expect(row(dialog, SUGGESTED).get_by_role("button")).to_have_text(["Use", "Load"])
    expect(dialog.get_by_role("textbox")).to_be_hidden()
    too_wide = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth).length"
    assert user.page.locator("html, header, #models, .sections").evaluate_all(too_wide) == 0
    assert user.button("Activity").bounding_box()["y"] < picker(user).bounding_box()["y"] < 64


def test_models_are_listed_loaded_and_unloaded(start_server, visit, model_folder, tmp_path):
    tables = {"huge": 'kv_memory = "2G"', "owl": "", "broken": "context = 100_000"}
    for name in tables:
        shutil.copytree(model_folder, tmp_path / name)
    config = "".join(f'[models.{name}]\nmodel = "{name}"\n{setting}\n' for name, setting in tables.items())
    (tmp_path / "stoker.toml").write_text(f'{config}[keys.guest]\nkey = "guest-secret"\n')
    flags = "--config", tmp_path / "stoker.toml", "--allow-downloads", *SMALL_MACHINE
    server = start_server(*tables, *flags, key="admin-secret")
    user = visit(server, "admin-secret")
    user.device.tolerate("a status of 500")
    expect(picker(user)).to_have_value("owl")  # The first one does not fit.
    dialog = open_models(user)
    expect(row(dialog, "huge")).to_contain_text("Does not fit: needs 2.1 GiB of memory, but 1.0 GiB is available")
    expect(row(dialog, "huge").get_by_role("button")).to_have_count(0)
    expect(row(dialog, "owl")).to_contain_text(re.compile(r"Not loaded · [\d.]+ MiB on disk · native runtime.*Fits"))

    user.button("Load broken").click()
    expect(row(dialog, "broken")).to_contain_text(re.compile("The last load failed: .*context"))
    user.double_click(user.button("Load owl"))
    expect(user.button("Unload owl")).to_be_focused()
    expect(dialog.get_by_role("status")).to_have_text("Loaded owl")
    assert offered(server)["owl"] == "loaded"
    adapter = write_peft(tmp_path / "tuned", seeded_factors(linear_shapes(model_folder)))
    server.post("/v1/load_lora_adapter", model="owl", lora_name="tuned", lora_path=str(adapter)).raise_for_status()
    user.return_to_window()
    expect(dialog.get_by_role("list", name="Based on owl")).to_have_text("tunedAdapterUse")
    expect(row(dialog, "owl").get_by_role("button")).to_have_text(["Use", "Unload"])  # It was named at the start.
    server.post("/v1/unload_lora_adapter", lora_name="tuned").raise_for_status()
    user.button("Unload owl").click()
    expect(row(dialog, "owl")).to_contain_text("Not loaded")

    server.ollama.create("poet", from_="owl", system="Rhyme.")
    user.return_to_window()
    expect(dialog.get_by_role("list", name="Based on owl")).to_contain_text("poetPreset")
    guest = visit(server, "guest-secret")
    expect(open_models(guest)).to_contain_text("you need an admin key")
    expect(guest.page.get_by_role("list", name="Models on this server").get_by_role("button")).to_have_text(["Use"] * 3)
    guest.button("Use poet").click()
    expect(picker(guest)).to_have_value("poet")
    expect(guest.box).to_be_focused()

    expect(guest.page.locator("#activity-state")).to_contain_text("admin")
    expect(guest.page.locator("#charts")).to_be_hidden()

    assert "Its model stays" in confirming(user, "Delete poet")
    expect(row(dialog, "poet")).to_have_count(0)
    assert list(offered(server)) == list(tables)
    assert server.metric("requests_total", route="/metrics", status="403") == 1
    assert "route=/web/" not in server.log
