"""The 135M from its download to its removal, in folders whose names have spaces and non-ASCII letters.

These tests run on every system, and need only pytest beside Stoker.
"""

import csv
import json
import socket
import subprocess
import sys
import time
import urllib.request

import psutil
import pytest

from stoker.models.hub.locate import locate
from tests.hub import Hub
from tests.platforms.served_chat import REQUEST, STOKER, bits_of, check, in_own_terminal, press_ctrl_c, serving

pytestmark = pytest.mark.slow

NAME = "org/owl"
LONG = {"messages": [{"role": "user", "content": "Count on: " + ", ".join(map(str, range(40)))}], "ignore_eos": True}


def stoker(*arguments, text=""):
    return subprocess.run([*STOKER, *arguments], input=text, capture_output=True, encoding="utf-8", timeout=300)


def succeed(*arguments, text=""):
    result = stoker(*arguments, text=text)
    assert result.returncode == 0, result.stderr
    return result.stdout


def engine_of(process):
    """On Windows, a virtual environment's launcher and a console host are among the descendants too."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    (engine,) = [child for child in descendants if "stoker.engine" in child.cmdline()]
    return engine


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    source = locate("HuggingFaceTB/SmolLM2-135M-Instruct").path
    folder = tmp_path_factory.mktemp("user") / "Jürgen 模型"
    (folder / "temp").mkdir(parents=True)
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        hub.add_folder(source)
        paths = {"STOKER_HOME": folder / "home", "HF_HUB_CACHE": folder / "hub", "TMPDIR": folder / "temp"}
        for name, value in (paths | {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": 0, "no_proxy": "127.0.0.1"}).items():
            patch.setenv(name, str(value))
        pulled = stoker("pull", NAME)
        hub.shutdown()
        assert pulled.returncode == 0, pulled.stderr
        assert "cannot be checked" not in pulled.stderr
        yield folder


def test_a_download_is_stored_once(folder):
    weights = [file for file in (folder / "hub").rglob("*") if not file.is_symlink() and file.stat().st_size > 10**8]
    assert len(weights) == 1


def test_a_server_outlives_its_engine_and_is_warm_after_a_restart(folder):
    with serving(NAME) as server:
        check(server.chat())
        port = server.url.rpartition(":")[2]
        taken = stoker("serve", NAME, "--port", port)
        assert "cannot listen on" in taken.stderr
        with server.post("/v1/sessions", {}) as response:
            session = json.load(response)["id"]
        server.chat(session={"id": session})
        expected = server.chat(**LONG, max_tokens=120)

        engine, positions = engine_of(server.process), []
        with server.post("/v1/chat/completions", REQUEST | LONG | {"max_tokens": 120, "stream": True}) as stream:
            for line in stream:
                choices = json.loads(line[6:])["choices"] if line.startswith(b"data: {") else []
                if logprobs := choices and choices[0].get("logprobs"):
                    if not positions:
                        engine.kill()
                    positions += logprobs["content"]
        assert bits_of({"choices": [{"logprobs": {"content": positions}}]}) == bits_of(expected)
        check(server.chat())
        engine = engine_of(server.process)
        assert "restarting it" in server.stop()
    assert has_ended(engine)
    assert list((folder / "temp").glob("stoker-*")) == []

    with serving(NAME, "--port", port) as server:
        again = server.chat(**LONG, max_tokens=120)
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 128
        assert bits_of(again) == bits_of(expected)
        server.chat(session={"id": session})
        engine = engine_of(server.process)
        server.process.kill()
        deadline = time.monotonic() + 60
        while not has_ended(engine):
            assert time.monotonic() < deadline, "the engine has outlived its parent"
            time.sleep(0.05)
    assert json.loads(succeed("sessions", "export", session))["turns"][1]["messages"] == REQUEST["messages"]


def test_ctrl_c_interrupts_a_waiting_program_and_spares_its_engine():
    program = f"""
import psutil, stoker
with stoker.load({NAME!r}, context=512) as model:
    engines = psutil.Process().children()
    for engine in engines:
        engine.suspend()
    try:
        reply = model.complete("Once")
        print("waiting", flush=True)
        reply.result()
    except KeyboardInterrupt:
        for engine in engines:
            engine.resume()
        long_grammar = 'root ::= "yes"' + "\\n" * 20_000  # A child process compiles it.
        print(model.complete("Once", grammar=long_grammar).result().text, all(one.is_running() for one in engines))
"""
    with in_own_terminal([sys.executable, "-c", program]) as process:
        assert process.stdout.readline() == "waiting\n", process.stderr.read()
        press_ctrl_c(process)
        assert process.communicate(timeout=120) == ("yes True\n", "")


def test_piped_text_keeps_its_letters():
    message = "Grüße aus 東京"
    with socket.socket() as closed:  # The default port may be the user's own server.
        closed.bind(("127.0.0.1", 0))
        port = str(closed.getsockname()[1])
        printed = succeed("chat", NAME, "--max-tokens", "4", "--port", port, text=f"{message}\r\n")
    assert message in succeed("sessions", "show", printed.split()[-1])


def test_a_batch_resumes_after_ctrl_c(folder):
    source, output = folder / "in.csv", folder / "Köln.csv"
    texts = [f"Grüße\n{index}" for index in range(60)]
    source.write_text("".join(f'"{text}"\n' for text in ["text", *texts]), encoding="utf-8-sig", newline="\r\n")
    command = ["batch", NAME, str(source), "-o", str(output), "--prompt", "{text}", "--max-tokens", "16"]
    with in_own_terminal([*STOKER, *command, "--max-running", "1"]) as process:
        assert "a reply was cut" in process.stderr.readline()
        engine = engine_of(process)
        engine.suspend()
        assert "another stoker batch is writing" in stoker(*command).stderr
        press_ctrl_c(process)
        assert "the same command to resume" in process.stderr.readline()
        engine.resume()
        assert process.wait(60) == 130
    succeed(*command)
    with output.open(encoding="utf-8-sig", newline="") as rows:
        assert [row["text"] for row in csv.DictReader(rows)] == texts


def test_a_server_runs_a_batch_and_deletes_its_files(folder):
    line = json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": REQUEST})
    part = "--x\r\nContent-Disposition: form-data; name={}\r\n\r\n{}\r\n".format
    form = part("purpose", "batch") + part("file; filename=in.jsonl", line) + "--x--\r\n"
    store = folder / "home/data/batches"
    with serving(NAME) as server:

        def call(path, data=None, **options):
            request = urllib.request.Request(f"{server.url}/v1/{path}", data, **options)
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
                return json.load(response)

        file = call("files", form.encode(), headers={"content-type": "multipart/form-data; boundary=x"})
        with server.post("/v1/batches", {"input_file_id": file["id"], "endpoint": "/v1/chat/completions"}) as response:
            batch = json.load(response)
        deadline = time.monotonic() + 120
        # Polling the server would fill the pipe of its log. A batch has ended when only its two files are left.
        while [len(list(store.glob(f"{name}/*"))) for name in ("files", "jobs")] != [2, 0]:
            assert time.monotonic() < deadline, "the batch has not ended"
            time.sleep(0.1)
        batch = call(f"batches/{batch['id']}")
        check(call(f"files/{batch['output_file_id']}/content")["response"]["body"])
        for id in (file["id"], batch["output_file_id"]):
            call(f"files/{id}", method="DELETE")
        server.stop()
    assert list((store / "files").iterdir()) == []


def test_a_model_can_be_removed_while_its_weights_are_mapped(folder):
    with serving(NAME) as server:
        succeed("remove", NAME)
        assert list((folder / "home").rglob("*.pack")) == []
        check(server.chat())
        server.stop()
    assert [file.name for file in folder.rglob("*") if file.is_file() and file.stat().st_size > 10**8] == []
