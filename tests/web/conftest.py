from contextlib import ExitStack, closing
from functools import cache

import pytest

from tests.extras import need
from tests.runtimes.native.families.vision import write_smolvlm
from tests.servers import RestartableServer, serving, write_long_model
from tests.web.browsers import PROGRAMS, TIMEOUT_MS, Browser, Device, expect

KEY = "open-sesame"
_ANSWER_YES = {"more": '{"choice": ["Yes"]}'}
_TEMPLATE = (
    "{% for m in messages %}{{ '<s>' + m.role + '\n' + (m.content or '') + '</s>' }}{% endfor %}"
    "{{ '<s>assistant\n' }}{{ '<think>\n' if enable_thinking else '' }}"
)


@pytest.fixture(scope="package")
def playwright():
    """It keeps an event loop running on this thread, so it must not outlast these tests."""
    need("playwright", "browser")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="package")
def browser_named(playwright, tmp_path_factory):
    """Starts each browser once, since Firefox takes seconds to start."""
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(closing(Browser(playwright, name, tmp_path_factory.mktemp(name)))))


@pytest.fixture(scope="module", params=PROGRAMS)
def browser(browser_named, request):
    return browser_named(request.param)


@pytest.fixture(scope="package")
def two_models(playwright, tmp_path_factory):
    """The arguments of `stoker serve` that offer `text-model` and `vision-model`."""
    folder = tmp_path_factory.mktemp("models")
    (write_long_model(folder / "text-model") / "chat_template.jinja").write_text(_TEMPLATE)
    write_smolvlm(folder / "vision-model")
    config = folder / "stoker.toml"
    names = ("text-model", "vision-model")
    config.write_text("".join(f'[models.{name}]\nmodel = "{name}"\n' for name in names))
    return [*names, "--config", config, "--threads", 1, "--kv-memory", "64M"]


@pytest.fixture(scope="package")
def server(two_models, tmp_path_factory):
    """It needs a key, and has its own session store. All tests and both browsers share it."""
    folder = tmp_path_factory.mktemp("web")
    with serving(folder, *two_models, key=KEY, environment={"STOKER_HOME": folder / "home"}) as server:
        yield server


@pytest.fixture
def start_server(tmp_path_factory):
    """Starts a `RestartableServer` with an empty STOKER_HOME, for one test."""

    def start(*arguments, environment=None, **options):
        folder = tmp_path_factory.mktemp("web")
        environment = {"STOKER_HOME": folder / "home"} | (environment or {})
        server = RestartableServer(folder, *arguments, environment=environment, **options)
        stack.callback(server.stop)
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture
def visit(browser, start_server):
    """Opens a server's page in a new profile. It takes the arguments of `Device`.

    It asks for `start_server` so that the pages close before those servers stop.
    """

    def visit(server, key=None, **options):
        device = stack.enter_context(closing(Device(browser, server.url, key, **options)))
        return device.open(server.url)

    with ExitStack() as stack:
        yield visit


@pytest.fixture
def no_chats(server):
    for session in server.http.get("/v1/sessions").json()["data"]:
        server.http.delete(f"/v1/sessions/{session['id']}")


@pytest.fixture
def anonymous(visit, server, no_chats):
    """A user who has not entered the key."""
    return visit(server)


def _ready(user):
    expect(user.page.get_by_role("combobox", name="Model")).to_have_value("text-model")
    return user


@pytest.fixture
def user(visit, server, no_chats):
    return _ready(visit(server, KEY, settings=_ANSWER_YES))


@pytest.fixture
def phone_user(visit, server, no_chats):
    """A user with a small touch screen. Use `click`, because Playwright's `tap` does nothing in Firefox."""
    return _ready(visit(server, KEY, settings=_ANSWER_YES, phone=True))
