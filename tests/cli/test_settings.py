"""A bad setting is one line at the start, and that line names the setting."""

import os
import re
from pathlib import Path

import pytest

import stoker
from stoker.cli import verbs  # noqa: F401 (Each flag registers its variable.)
from stoker.cli.commands.environment import KNOWN_VARIABLES
from stoker.fleet.settings import read_settings
from stoker.generation.input.template_check import read_checked_template
from tests.cli.commands import error_line, run_here
from tests.text.families import REAL

MISSING = "./missing.gguf"


@pytest.fixture(autouse=True)
def never_serve(monkeypatch):
    monkeypatch.setattr("stoker.server.http.HttpServer.run", lambda _: None)


def serve(*arguments):
    return run_here("serve", *arguments, "--port", 0)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("API_KEY", ""),
        ("API_KEY", " "),
        ("API_KEY", "Zebra\nZebra"),
        ("API_KEY", "\ufeffZebra"),
        ("TLS_CERT", ""),
        ("TLS_KEY", ""),
        ("CONFIG", ""),
        ("HOME", __file__),
        ("HOME", f"{__file__}/home"),
        ("HOME", "~nobody-at-all/home"),
        ("ISA", "mmx"),
        ("LOG_FORMAT", "xml"),
        ("MEMORY", "0"),
        ("KV_MEMORY", "9" * 400),
        ("DISK_CACHE", "-1G"),
        ("KEEP_ALIVE", "soon"),
        ("THREADS", "many"),
        ("THREADS", "0"),
        ("FIM_DEADLINE_MS", "-1"),
        ("ALLOW_IMAGE_FOLDER", __file__),
        ("ALLOW_IMAGE_HOST", "https://images.test"),
    ],
    ids=lambda value: ascii(value)[-20:],
)
def test_a_bad_variable_is_named_before_any_model_is_looked_for(monkeypatch, variable, value):
    monkeypatch.setenv(f"STOKER_{variable}", value)
    result = serve(MISSING)
    line = error_line(result, status=result.returncode or 1)
    assert (f"STOKER_{variable}" in line, "Zebra" in line) == (True, False)


def test_a_home_that_is_not_writable_is_refused(home, monkeypatch):
    home.mkdir(0o500)
    if os.getuid() == 0:  # Modes do not bind root.
        monkeypatch.setattr(os, "access", lambda path, _: path != home)
    assert f"STOKER_HOME cannot be used: {home} is not a writable folder" in error_line(serve(MISSING))


@pytest.mark.parametrize(
    "verb", [("generate", MISSING, "Hi", "--no-stdin"), ("engine", MISSING, "--connect", "ipc://x"), ("doctor",)]
)
def test_other_verbs_check_the_variables_too(monkeypatch, verb):
    monkeypatch.setenv("STOKER_LOG_FORMAT", "xml")
    assert "STOKER_LOG_FORMAT" in error_line(run_here(*verb))


def test_the_ray_application_names_an_empty_key(monkeypatch):
    monkeypatch.setenv("STOKER_API_KEY", "")
    with pytest.raises(stoker.RequestError, match="STOKER_API_KEY is empty"):
        read_settings({"model": "any"})


@pytest.mark.parametrize(
    ("variable", "value", "warning"),
    [
        ("STOKER_APIKEY", "Zebra", "did you mean STOKER_API_KEY?"),
        ("stoker_port", "1", "did you mean STOKER_PORT?"),
        ("STOKER_ALLOW_HOST", "http://box.lan", "--allow-host 'http://box.lan' matches no request"),
        ("STOKER_ALLOW_ORIGIN", "box.lan", "--allow-origin 'box.lan' matches no request"),
        ("STOKER_API_KEY", "Zebra\u00e9", "--api-key is not ASCII"),
        ("STOKER_ALLOW_ORIGIN", "* http://localhost:* https://box.lan/ null", None),
        ("STOKER_KEY_ALICE", "Zebra", None),
    ],
)
def test_a_setting_without_effect_is_a_warning(monkeypatch, caplog, variable, value, warning):
    monkeypatch.setenv(variable, value)
    assert "missing.gguf" in error_line(serve(MISSING))
    assert [warning in message and "Zebra" not in message for message in caplog.messages] == [True] * bool(warning)


def test_every_variable_that_the_source_reads_is_known():
    source = "".join(file.read_text() for file in Path(stoker.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'"(STOKER_[A-Z_]*[A-Z])"', source)) <= KNOWN_VARIABLES


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("\n<!DOCTYPE html><html><body>{{ messages }}</body></html>", "is an HTML page"),
        ("404: Not Found", "does not show the user's message"),
        ("", "does not show the user's message"),
        ("{{ bos_token + eos_token }}{{ prompt }}", "does not show the user's message"),
        ("{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}", "does not show"),
        ("{{ .Prompt }}", "does not compile"),
    ],
)
def test_a_template_that_would_drop_the_message_is_refused(tmp_path, source, problem):
    (file := tmp_path / "chat.jinja").write_text(source)
    with pytest.raises(stoker.ModelError, match=f"chat.jinja.*{problem}"):
        read_checked_template(file)


def test_real_templates_pass(tmp_path, caplog):
    parts = "{% for m in messages %}{% for part in m.content %}{{ part.text | upper }}{% endfor %}{% endfor %}"
    for source in (*REAL.values(), parts):
        (file := tmp_path / "chat.jinja").write_text(source)
        assert read_checked_template(file) == source
    assert caplog.messages == []


def test_a_template_that_needs_a_variable_is_only_a_warning(tmp_path, caplog):
    (file := tmp_path / "chat.jinja").write_text("{{ persona + messages[-1].content }}")
    read_checked_template(file)
    assert "'persona' is undefined" in caplog.text


def test_the_library_refuses_such_a_template(owl, tmp_path):
    (file := tmp_path / "chat.jinja").write_text("404: Not Found")
    with pytest.raises(stoker.ModelError, match="does not show the user's message"):
        stoker.load(owl, chat_template=file)


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ('chat_template = "page.jinja"', "page.jinja is an HTML page"),
        ('logit_processors = ["ban=no_such_module:ban"]', "logit processor 'ban=no_such_module:ban' cannot be loaded"),
        ('runtime = "onnx"', "runtime onnx needs its extra"),
    ],
)
def test_a_model_that_loads_on_first_use_is_checked_at_the_start(owl, tiny, tmp_path, monkeypatch, setting, problem):
    monkeypatch.setattr("stoker.models.runtime_choice.find_spec", lambda _: None)
    (tmp_path / "page.jinja").write_text("<html></html>")
    (tmp_path / "models.toml").write_text(f'[models.a]\nmodel = "{owl}"\n{setting}')
    assert problem in error_line(serve("a", tiny, "--config", tmp_path / "models.toml"))


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--context 99999", "context 99999 is more than"),
        ("--kv-memory 1K", "kv_memory is too small"),
        ("--memory 1M", "but 1.0 MiB is available"),
        ("--threads 1", None),
    ],
)
def test_an_option_that_misfits_a_model_is_a_warning(owl, tiny, caplog, flags, problem):
    assert serve(owl, tiny, *flags.split()).returncode == 0
    warnings = [message for message in caplog.messages if message.startswith("owl will not load: ")]
    assert [problem in message for message in warnings] == [True] * bool(problem)


def test_an_option_of_another_runtime_is_a_warning(owl, tiny, tmp_path, caplog):
    (tmp_path / "models.toml").write_text(f'[models.a]\nmodel = "{owl}"\nproviders = ["CPUExecutionProvider"]')
    assert serve("a", tiny, "--config", tmp_path / "models.toml").returncode == 0
    assert "a will not load: the providers option" in caplog.text
