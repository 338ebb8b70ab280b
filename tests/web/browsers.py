"""Starts the Chromium or Firefox on PATH headless, and operates the page as a user would."""

import json
import shutil

from tests.extras import lacking
from tests.servers import wait_until

TIMEOUT_MS = 60_000
PROGRAMS = {"chromium": ["chromium", "chromium-browser", "google-chrome"], "firefox": ["firefox-esr", "firefox"]}
INSECURE_HOST = "stoker.test"  # In Chromium it is loopback, but not a secure origin.
_CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1",
    # The first three start processes for each test. The rest are from Playwright's own list, which this replaces.
    "--disable-features=SpareRendererForSitePerProcess,WebUIOmniboxPopup,WebUIOmniboxAimPopup,"
    "AimEnabled,DialMediaRouteProvider,HttpsUpgrades,MediaRouter,NetworkTimeServiceQuerying,OptimizationHints,"
    "Translate,AvoidUnnecessaryBeforeUnloadCheckSync,DestroyProfileOnBrowserClose,PaintHolding",
]
_FIREFOX_PREFERENCES = {
    # Firefox makes no background requests. The tests use IP addresses, so it resolves no names either.
    "app.normandy.enabled": False,
    "app.update.auto": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.update.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.blocklist.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "messaging-system.rsexperimentloader.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
    # Firefox has no clipboard permission to grant.
    "dom.events.testing.asyncClipboard": True,
    "media.navigator.streams.fake": True,
    "media.navigator.permission.disabled": True,
    # Each test would otherwise start several processes.
    "dom.ipc.processPrelaunch.enabled": False,
    "dom.ipc.keepProcessesAlive.web": 1,
    "fission.autostart": False,
}
_COARSE_POINTER, _FINE_POINTER_THAT_HOVERS = 1, 6
# Typing these in every test would take as long as many tests do.
_FILL_STORAGE = """(url, key, settings) => {
    if (location.origin !== url) return;
    if (key) sessionStorage["stoker.key"] ??= key;
    if (settings) localStorage["stoker.settings"] ??= JSON.stringify(settings);
}"""


def expect(actual):
    from playwright.sync_api import expect

    return expect(actual)


class Browser:
    def __init__(self, playwright, name, downloads):
        self.name, self._playwright, self._downloads, self._launched = name, playwright, downloads, {}
        self._program = next(filter(None, map(shutil.which, PROGRAMS[name])), None)
        if self._program is None:
            lacking(f"{name} is not on PATH")

    def context(self, phone=False, dark=False, microphone=None):
        """Returns a browser profile with empty storage.

        `microphone` is a WAV file for Chromium's fake device to play. Firefox's plays only a tone.
        """
        viewport = {"width": 360, "height": 640} if phone else {"width": 1280, "height": 800}
        if self.name == "chromium":
            fake = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={microphone}%noloop"]
            return self._launch(args=_CHROMIUM_FLAGS + (fake if microphone else [])).new_context(
                viewport=viewport,
                is_mobile=phone,
                has_touch=phone,
                color_scheme="dark" if dark else "light",
                permissions=["clipboard-read", "clipboard-write", *(["microphone"] if microphone else [])],
            )
        # Playwright drives a stock Firefox through WebDriver BiDi, which cannot emulate a pointer or a theme there.
        pointer = _COARSE_POINTER if phone else _FINE_POINTER_THAT_HOVERS
        preferences = _FIREFOX_PREFERENCES | {
            "ui.primaryPointerCapabilities": pointer,
            "ui.allPointerCapabilities": pointer,
            "ui.systemUsesDarkTheme": int(dark),
        }
        return self._launch(channel="moz-firefox", firefox_user_prefs=preferences).new_context(viewport=viewport)

    def _launch(self, **options):
        key = json.dumps(options)
        if key not in self._launched:
            self._launched[key] = self._playwright[self.name].launch(
                executable_path=self._program, downloads_path=self._downloads, **options
            )
        return self._launched[key]

    def download(self, page, action):
        if self.name == "chromium":
            with page.expect_download() as started:
                action()
            return started.value.suggested_filename, started.value.path().read_bytes()

        # Playwright reports no download from Firefox, which keeps an empty file and a partial one until it is done.
        def finished():
            files = list(self._downloads.iterdir())
            return len(files) == 1 and files[0].suffix != ".part" and files[0].stat().st_size and files[0]

        action()
        file = wait_until(finished)
        content = file.read_bytes()
        file.unlink()
        return file.name, content

    def close(self):
        for launched in self._launched.values():
            launched.close()


class Device:
    """The tabs of one browser profile on one server, and the errors and requests of them all."""

    def __init__(self, browser, url, key, settings=None, **options):
        """Each tab starts as if `key` had been entered, and the profile as if `settings` had been."""
        self.browser, self._url = browser, url
        self.context = context = browser.context(**options)
        context.add_init_script(f"({_FILL_STORAGE})(...{json.dumps([url, key, settings])})")
        self._tolerated, self._errors, self._addresses = ["a status of 4"], [], []
        context.set_default_timeout(TIMEOUT_MS)
        context.on("request", lambda request: self._addresses.append(request.url))
        context.on("console", lambda line: line.type == "error" and self._errors.append(line.text))
        context.on("weberror", lambda thrown: self._errors.append(f"{thrown.error.name}: {thrown.error.message}"))

    def open(self, address):
        user = User(self, self.context.new_page())
        user.page.goto(address)
        return user

    def tolerate(self, *texts):
        """Allows the errors that contain one of these texts."""
        self._tolerated += texts

    def tolerate_outage(self):
        """Chromium logs each failed request as an error, even if the page handles it."""
        self.tolerate("Failed to load resource: net::ERR_", "a status of 5")

    def close(self):
        """Checks that the page had no errors and contacted no other server."""
        self.context.close()
        errors = [error for error in self._errors if not any(text in error for text in self._tolerated)]
        assert not errors, errors
        own = (f"{self._url}/", f"blob:{self._url}/", "data:")
        others = [address for address in self._addresses if not address.startswith(own)]
        assert not others, others


class User:
    """One tab, and what a person does in it."""

    def __init__(self, device, page):
        self.device, self.page = device, page
        self.box = page.get_by_role("textbox", name="Message", exact=True)
        self.turns = page.get_by_role("article")
        self.last = self.turns.last

    def enter_key(self, key):
        field = self.page.get_by_label("API key", exact=True)
        field.fill(key)
        field.press("Enter")
        expect(field).to_be_hidden()

    def new_tab(self):
        """Opens this tab's address in another tab of the same browser."""
        return self.device.open(self.page.url)

    def return_to_window(self):
        """The page then reads the chats and the models again."""
        self.page.evaluate("dispatchEvent(new Event('focus'))")

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")

    def download(self, action):
        """Calls `action`, and returns the name and bytes of the file that it makes the browser save."""
        return self.device.browser.download(self.page, action)

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def double_click(self, target):
        if self.device.browser.name == "chromium":
            target.dblclick()
            return
        # Playwright's double click reaches Firefox as two first clicks, so the second one is a synthetic event.
        point = self.page.evaluate_handle("() => { const p = []; onpointerdown = (e) => p.push(e.x, e.y); return p }")
        target.click()
        point.evaluate("""([x, y]) => document.elementFromPoint(x, y).dispatchEvent(
            new MouseEvent("click", { detail: 2, bubbles: true, cancelable: true }))""")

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
        expect(self.page.locator("article[aria-busy]")).to_have_count(0)
        assert self.page.locator(".failure, #composer .error:visible").all_inner_texts() == []
        return self.last.locator(".reply")
