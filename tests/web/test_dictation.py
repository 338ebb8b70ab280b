"""The microphone button, with a fake capture device and the real speech model."""

import re
from types import SimpleNamespace

import pytest

from tests.servers import serving, wait_until
from tests.speech import encoded, speak
from tests.web.browsers import INSECURE_HOST, expect
from tests.web.conftest import KEY

ROUTE = "**/v1/audio/transcriptions"
# Chromium's voice processing distorts synthetic speech enough for the model to mishear it, so this turns that off.
_WATCH_MICROPHONE = """() => {
    const unprocessed = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
    const ask = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
    window.tracks = [];
    navigator.mediaDevices.getUserMedia = async (wanted) => {
        await window.prompted;
        const stream = await ask({ ...wanted, audio: wanted.audio && unprocessed });
        tracks.push(...stream.getTracks());
        return stream;
    };
}"""
only_chromium = pytest.mark.parametrize("browser", ["chromium"], indirect=True)


@pytest.fixture(scope="module")
def microphone(playwright, tmp_path_factory):
    file = tmp_path_factory.mktemp("microphone") / "speech.wav"
    file.write_bytes(encoded(speak("Well, what is the weather like today?"), "wav", 48_000))
    return file


@pytest.fixture(scope="module")
def speech_only(microphone, speech_model_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dictation")
    environment = {"STOKER_HOME": folder / "home"}
    with serving(folder, speech_model_path, "--allow-host", INSECURE_HOST, key=KEY, environment=environment) as server:
        yield server


@pytest.fixture
def speaker(visit, speech_only, microphone):
    user = visit(speech_only, KEY, microphone=microphone)
    user.page.evaluate(_WATCH_MICROPHONE)
    return user


def status(user):
    return user.page.locator("#composer").get_by_role("status")


def record(user, seconds):
    user.button("Dictate").click()
    wait_for_time(user, seconds)
    user.button("Finish dictating").click()


def wait_for_time(user, seconds):
    expect(user.page.get_by_role("timer")).to_have_text(re.compile(rf"0:(0[{seconds}-9]|[1-5]\d)"))


def wait_for_release(user, tracks):
    wait_until(lambda: user.page.evaluate("tracks.map((track) => track.readyState)") == ["ended"] * tracks)


@only_chromium
def test_speech_is_put_at_the_cursor_by_keyboard_and_not_sent(speaker):
    expect(speaker.page.get_by_text("It has a speech model")).to_be_visible()
    speaker.box.fill("Before.After.")
    speaker.box.evaluate("(box) => box.setSelectionRange(7, 7)")
    for key in ("Tab", "Tab", "Enter"):
        speaker.page.keyboard.press(key)
    expect(status(speaker)).to_have_text("Recording")
    expect(speaker.button("Finish dictating")).to_be_focused()
    wait_for_time(speaker, 3)
    speaker.page.keyboard.press("Space")
    dictated = re.compile(r"^Before\. \S.*weather like today.? After\.$")
    expect(speaker.box).to_have_value(dictated)
    expect(speaker.box).to_be_focused()
    expect(speaker.page.locator("#spoken")).to_contain_text("weather like today")
    expect(status(speaker)).to_be_empty()
    wait_for_release(speaker, 1)
    speaker.page.reload()
    expect(speaker.box).to_have_value(dictated)
    expect(speaker.turns).to_have_count(0)
    speaker.button("Models").click()
    expect(speaker.page.get_by_role("list", name="Models on this server")).to_contain_text("Speech model")


def test_the_server_reads_each_browsers_recording(speaker):
    with speaker.page.expect_response(ROUTE) as response:
        record(speaker, 1)
    assert response.value.status == 200
    expect(status(speaker)).to_be_empty()
    wait_for_release(speaker, 1)


@only_chromium
def test_each_state_can_be_cancelled(speaker):
    held = []
    speaker.page.route(ROUTE, lambda route: held.append(route))
    speaker.page.evaluate("() => { window.prompted = new Promise((resolve) => (window.allow = resolve)) }")
    speaker.button("Dictate").click()
    expect(status(speaker)).to_have_text("Waiting for the microphone")
    speaker.button("Cancel dictation").click()
    expect(speaker.button("Dictate")).to_be_focused()
    speaker.page.evaluate("allow()")
    wait_for_release(speaker, 1)

    speaker.button("Dictate").click()
    expect(status(speaker)).to_have_text("Recording")
    speaker.page.keyboard.press("Escape")
    wait_for_release(speaker, 2)

    record(speaker, 1)
    expect(status(speaker)).to_have_text("Transcribing")
    expect(speaker.button("Dictate")).to_be_disabled()
    wait_for_release(speaker, 3)
    with speaker.page.expect_event("requestfailed"):
        speaker.button("Cancel dictation").click()
    expect(status(speaker)).to_be_empty()
    expect(speaker.page.locator("#notice")).to_be_empty()
    assert (speaker.box.input_value(), len(held)) == ("", 1)


@only_chromium
def test_a_recording_outlasts_an_error_and_a_request_for_the_key(speaker):
    speaker.device.tolerate_outage()
    failure = {"error": {"message": "the engine <b>died</b>"}}
    speaker.page.route(ROUTE, lambda route: route.fulfill(status=500, json=failure), times=1)
    record(speaker, 3)
    expect(speaker.page.locator("#notice")).to_contain_text("not transcribed: the engine <b>died</b>")
    speaker.button("Transcribe again").evaluate("(button) => { sessionStorage['stoker.key'] = 'old'; button.click() }")
    speaker.enter_key(KEY)
    expect(speaker.box).to_have_value(re.compile("weather like today"))
    expect(speaker.page.locator("#notice")).to_be_empty()


@only_chromium
def test_a_denied_permission_is_explained(speaker):
    speaker.device.context.clear_permissions()
    speaker.device.context.grant_permissions([])
    speaker.button("Dictate").click()
    expect(speaker.page.locator("#notice")).to_contain_text("The microphone is blocked")
    expect(status(speaker)).to_be_empty()


@only_chromium
def test_an_insecure_origin_is_explained(visit, speech_only, microphone):
    user = visit(SimpleNamespace(url=speech_only.url.replace("127.0.0.1", INSECURE_HOST)), KEY, microphone=microphone)
    user.button("Dictate").click()
    expect(user.page.locator("#notice")).to_contain_text("only over HTTPS or on localhost")


@only_chromium
def test_there_is_no_button_without_a_speech_model(user):
    expect(user.button("Attach")).to_be_visible()
    expect(user.button("Dictate")).to_be_hidden()
