"""Images through each dialect's SDK, and where a server may get them from."""

import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

import stoker
from stoker.errors import EngineError
from stoker.images import fetching
from stoker.images.allowlist import MediaAllowlist
from stoker.images.fetching import fetch
from stoker.images.limits import MAX_BYTES, MAX_COUNT, MAX_FETCHES, UnusableImageError
from stoker.tasks.turns.store import open_store
from tests.images.samples import data_url, encoded, noise, saved, text
from tests.servers import CHAT, MESSAGES, serving, serving_here, user, wait_until

PHOTO, OTHER = saved(noise((90, 20), 20), "JPEG"), saved(noise((90, 20), 21), "WEBP")
BROKEN = PHOTO[:-300]
GREEDY = {"temperature": 0, "max_tokens": 8}


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        target = {"/moved": "/photo", "/loop": "/loop"}.get(self.path) or self.path.partition("/to/")[2]
        self.send_response(302 if target else 404 if self.path == "/absent" else 200)
        self.send_header("Location", target)
        if self.path == "/huge":
            self.send_header("Content-Length", MAX_BYTES + 1)
        self.end_headers()
        if self.path == "/photo":
            self.wfile.write(PHOTO)
        if self.path == "/stalled":
            self.rfile.read()

    def log_message(self, *_):
        pass


def start_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as host:
        host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.02,), daemon=True).start()
        yield host
        host.shutdown()


allowed = pytest.fixture(start_host, scope="module", name="allowed")
other_host = pytest.fixture(start_host, scope="module", name="other_host")


@pytest.fixture(scope="module")
def image_dir(tmp_path_factory):
    (image_dir := tmp_path_factory.mktemp("files") / "folder").mkdir()
    for file in (image_dir / "my photo.jpg", image_dir.parent / "private.jpg"):
        file.write_bytes(PHOTO)
    (image_dir / "link.jpg").symlink_to(image_dir.parent / "private.jpg")
    os.mkfifo(image_dir / "pipe")
    return image_dir


@pytest.fixture(scope="module")
def server(folders, image_dir, allowed):
    flags = "--threads", 1, "--allow-image-folder", image_dir, "--allow-image-host", allowed.name
    with serving(image_dir.parent, folders["smolvlm"], *flags) as server:
        yield server


def chat_part(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def response_part(data, **fields):
    return {"type": "input_image", "image_url": data_url(data), **fields}


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": encoded(data)}}


def chat(server, messages):
    reply = server.chat(messages, **GREEDY)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def ask(server, url, **fields):
    return chat(server, user([chat_part(url, **fields), text("Why?")]))


def respond(server, items, **options):
    return server.client.responses.create(model="any", input=items, temperature=0, max_output_tokens=8, **options)


def message(server, messages):
    reply = server.anthropic.messages.create(model="any", messages=messages, max_tokens=8, extra_body=GREEDY)
    count = server.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens
    assert count == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    return reply.content[0].text, count


def refused(server, url):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(server, url)
    assert caught.value.param == "messages[0].content[0]"
    return caught.value.body["message"]


def test_every_dialect_builds_the_same_prompt(server):
    answer = ask(server, data_url(PHOTO))
    assert answer != ask(server, data_url(OTHER))
    response = respond(server, user([response_part(PHOTO), {"type": "input_text", "text": "Why?"}]))
    assert (response.output_text, response.usage.input_tokens) == answer
    assert message(server, user([block(PHOTO), text("Why?")])) == answer
    options = {"temperature": 0, "num_predict": 8}
    reply = server.ollama.chat("any", [{"role": "user", "content": "Why?", "images": [PHOTO]}], options=options)
    assert (reply.message.content, reply.prompt_eval_count) == answer
    reply = server.ollama.generate("any", "Why?", images=[PHOTO], options=options)
    assert (reply.response, reply.prompt_eval_count) == answer


def test_a_tool_can_return_an_image(server):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": [text("See"), chat_part(data_url(PHOTO))]}
    answer = chat(server, [*user("Look"), {"role": "assistant", "tool_calls": [call]}, result])
    output = [{"type": "input_text", "text": "See"}, response_part(PHOTO)]
    items = [
        {"type": "function_call", "call_id": "c", **call["function"]},
        {"type": "function_call_output", "call_id": "c", "output": output},
    ]
    response = respond(server, [*user("Look"), *items])
    assert (response.output_text, response.usage.input_tokens) == answer
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text("See"), block(PHOTO)]}
    assert message(server, [*user("Look"), use, *user([result])]) == answer


def test_a_stored_response_keeps_its_image_once(server):
    constrained = {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"enum": ["a"]}}}}
    first = respond(server, question := user([response_part(OTHER, detail="low")]), **constrained)
    second = respond(server, "More", previous_response_id=first.id)
    whole = respond(server, [*question, {"role": "assistant", "content": first.output_text}, *user("More")])
    assert (second.output_text, second.usage.input_tokens) == (whole.output_text, whole.usage.input_tokens)
    assert first.usage.input_tokens < 5 * 16
    assert server.client.responses.input_items.list(first.id).data[0].content[0].image_url == data_url(OTHER)
    assert server.client.responses.input_items.list(second.id).data[-1].content[0].image_url == data_url(OTHER)
    assert repr(open_store().path(first.id, first.id)).count(encoded(OTHER)) == 1


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (CHAT, {"messages": [*user("a"), *user([chat_part(data_url(BROKEN))])]}, "messages[1].content[0]"),
        (CHAT, {"messages": user([{"type": "video_url", "video_url": {}}])}, "messages[0].content[0]"),
        (CHAT, {"messages": user([chat_part("a", detail="huge")])}, "messages[0].content[0].image_url"),
        (CHAT, {"messages": [{"role": "system", "content": [chat_part(data_url(PHOTO))]}]}, "messages[0].content[0]"),
        ("/v1/responses", {"instructions": "a", "input": user([response_part(BROKEN)])}, "input[0].content[0]"),
        ("/v1/responses", {"input": user([{"type": "input_image", "file_id": "a"}])}, "input[0].content[0].file_id"),
        (MESSAGES, {"system": "a", "messages": user([text("a"), block(BROKEN)])}, "messages[0].content[1]"),
        ("/api/chat", {"messages": [{"role": "user", "images": [encoded(PHOTO), "?"]}]}, "messages[0].images[1]"),
        ("/api/generate", {"images": [encoded(BROKEN)]}, "images[0]"),
        ("/api/generate", {"prompt": "a", "raw": True, "images": [encoded(PHOTO)]}, "images"),
    ],
)
def test_a_refusal_names_the_part(server, path, fields, name):
    response = server.post(path, **fields)
    assert response.status_code == 400
    assert name in response.text


def test_an_unusable_image_in_a_result_becomes_a_note_and_the_others_stay(server):
    def ask_with(*content):
        messages = user([{"type": "tool_result", "tool_use_id": "c", "content": list(content)}])
        return server.post(f"{MESSAGES}/count_tokens", messages=messages).json()

    (warning,) = ask_with(block(b""), block(PHOTO))["stoker"]["warnings"]
    assert (warning["code"], warning["param"]) == ("omitted_content", "messages[0].content[0].content[0]")
    assert "stoker" not in ask_with(block(PHOTO))
    (warning,) = ask_with(*[block(saved(noise((8, 8), 1), "PNG"))] * (MAX_COUNT + 1))["stoker"]["warnings"]
    assert f"at most {MAX_COUNT} images" in warning["message"]


def test_a_result_with_damaged_pixels_or_a_missing_url_is_served_after_one_try(server, allowed):
    allowed.asked.clear()
    parts = [chat_part(data_url(BROKEN)), chat_part(f"http://{allowed.name}/absent")]
    reply = server.post(CHAT, messages=[{"role": "tool", "content": parts}], truncation="auto", **GREEDY).json()
    assert [warning["code"] for warning in reply["stoker"]["warnings"]] == ["omitted_content"] * 2
    assert allowed.asked == ["/absent"]


def test_ollamas_context_goes_on_without_the_images(server):
    options = {"stream": False, "options": {"num_predict": 1}}
    first = server.post("/api/generate", prompt="a", images=[encoded(PHOTO)], **options).json()
    second = server.post("/api/generate", prompt="b", context=first["context"], **options).json()
    assert ("warnings" in first["stoker"], second["stoker"]["warnings"][0]["param"]) == (False, "context")


def test_files_are_read_only_under_an_allowed_folder(server, image_dir):
    assert ask(server, (image_dir / "my photo.jpg").as_uri()) == ask(server, data_url(PHOTO))
    (outside,) = {
        refused(server, f"{image_dir.as_uri()}/{name}") for name in ("../private.jpg", "../absent", "link.jpg")
    }
    assert "--allow-image-folder" in outside
    assert "regular file" in refused(server, (image_dir / "pipe").as_uri())
    assert "malformed" in refused(server, f"{image_dir.as_uri()}/%00")


def test_urls_are_fetched_only_from_an_allowed_host(server, allowed, other_host):
    assert ask(server, f"http://{allowed.name}/moved") == ask(server, data_url(PHOTO))
    for path, words in {"absent": "404", "loop": "redirects", "huge": "MiB", "empty": "not a PNG"}.items():
        assert words in refused(server, f"http://{allowed.name}/{path}")
    for start in ("http://", f"http://{allowed.name}@", f"http://{allowed.name}/to/http://"):
        assert "--allow-image-host" in refused(server, f"{start}{other_host.name}/photo")
    assert not other_host.asked


def test_a_download_ends_at_its_deadline(allowed):
    with pytest.raises(UnusableImageError, match="too long"):
        fetch(f"http://{allowed.name}/stalled", MediaAllowlist.of(hosts=[allowed.name]), time.monotonic() + 0.1)


def test_the_deadline_covers_resolving_the_name(allowed, monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: answered.wait() and [])
    try:
        with pytest.raises(UnusableImageError, match="too long"):
            fetch(f"http://{allowed.name}/photo", MediaAllowlist.of(hosts=[allowed.name]), time.monotonic() + 0.1)
    finally:
        answered.set()


def test_stalled_downloads_delay_no_other_until_the_limit_refuses_it(allowed, monkeypatch):
    def download(host):
        return fetch(f"http://{host}/photo", MediaAllowlist.of(hosts=[host]), time.monotonic() + 60)

    wait_until(lambda: fetching._fetches._left == MAX_FETCHES)  # Earlier downloads have ended.
    monkeypatch.setattr(fetching, "_fetches", quota := fetching._Quota(7, "7 images"))
    with ThreadPoolExecutor(7) as threads, socket.create_server(("127.0.0.1", 0)) as silent:
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        stalled = [threads.submit(download, host) for _ in range(6)]
        wait_until(lambda: quota._left == 1)
        assert download(allowed.name) == PHOTO
        wait_until(lambda: quota._left == 1)
        stalled.append(threads.submit(download, host))
        wait_until(lambda: quota._left == 0)
        with pytest.raises(EngineError, match="7 images") as error:
            download(allowed.name)
        assert error.value.code == "overloaded"
        assert not any(one.done() for one in stalled)
    wait_until(lambda: quota._left == 7)


def test_downloads_share_a_limit_on_bytes(allowed, monkeypatch):
    arguments = f"http://{allowed.name}/photo", MediaAllowlist.of(hosts=[allowed.name]), time.monotonic() + 60
    monkeypatch.setattr(fetching, "_bytes", quota := fetching._Quota(len(PHOTO), "bytes"))
    assert fetch(*arguments) == fetch(*arguments) == PHOTO
    quota.take(1)
    with pytest.raises(EngineError, match="limit of bytes"):
        fetch(*arguments)


def test_the_allowlist_is_empty_by_default(folders, image_dir, other_host):
    with stoker.load(folders["gemma3"], threads=1) as model, serving_here(model._pipeline) as server:
        assert "--allow-image-folder" in refused(server, (image_dir / "my photo.jpg").as_uri())
        assert "--allow-image-host" in refused(server, f"http://{other_host.name}/photo")
        as_in_the_library = {"type": "image", "image": str(image_dir / "my photo.jpg")}
        assert server.post(CHAT, messages=user([as_in_the_library])).status_code == 400
    assert not other_host.asked
