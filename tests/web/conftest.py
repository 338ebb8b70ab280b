import pytest

from tests.runtimes.native.families.vision import write_smolvlm
from tests.servers import serving, write_long_model
from tests.web.chromium import TIMEOUT_MS, User, expect, launched

KEY = "open-sesame"
_TEMPLATE = (
    "{% for m in messages %}{{ '<s>' + m.role + '\n' + (m.content or '') + '</s>' }}{% endfor %}"
    "{{ '<s>assistant\n' }}{{ '<think>\n' if enable_thinking else '' }}"
)


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    """It offers `text-model` and `vision-model`, needs a key, and has its own session store."""
    folder = tmp_path_factory.mktemp("web")
    (write_long_model(folder / "text-model") / "chat_template.jinja").write_text(_TEMPLATE)
    write_smolvlm(folder / "vision-model")
    config = folder / "stoker.toml"
    names = ("text-model", "vision-model")
    config.write_text("".join(f'[models.{name}]\nmodel = "{name}"\n' for name in names))
    arguments = [*names, "--config", config, "--threads", 1, "--kv-memory", "64M"]
    with serving(folder, *arguments, key=KEY, environment={"STOKER_HOME": folder / "home"}) as server:
        yield server


@pytest.fixture
def anonymous(browser, server):
    """A user without the key. Teardown checks that the page had no errors and contacted no other server."""
    for session in server.http.get("/v1/sessions").json()["data"]:
        server.http.delete(f"/v1/sessions/{session['id']}")
    context = browser.new_context(
        viewport={"width": 1280, "height": 800}, permissions=["clipboard-read", "clipboard-write"]
    )
    context.set_default_timeout(TIMEOUT_MS)
    page, addresses, errors = context.new_page(), [], []
    context.on("request", lambda request: addresses.append(request.url))
    page.on("pageerror", errors.append)
    page.on("console", lambda line: line.type == "error" and "a status of 4" not in line.text and errors.append(line))
    page.goto(server.url)
    yield User(page)
    context.close()
    assert errors == []
    assert [address for address in addresses if not address.startswith(f"{server.url}/")] == []


@pytest.fixture
def user(anonymous):
    field = anonymous.page.get_by_label("API key", exact=True)
    field.fill(KEY)
    field.press("Enter")
    expect(anonymous.page.get_by_role("combobox", name="Model")).to_have_value("text-model")
    anonymous.script("Yes")
    return anonymous
