"""A server with a certificate from a private authority, its clients, and the files that cannot be used."""

import ssl

import httpx
import openai
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from stoker.client.chats import Chats
from stoker.client.server import Client
from stoker.server.tls import load_tls
from tests.cli.commands import error_line, run_here
from tests.servers import serving, user

AUTHORITY = trustme.CA()
LEAF = AUTHORITY.issue_cert("127.0.0.1")
CERT, KEY = LEAF.cert_chain_pems[0].bytes(), LEAF.private_key_pem.bytes()
ENCRYPTED_KEY = serialization.load_pem_private_key(KEY, None).private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"secret")
)


def as_notepad_saves(pem):
    return b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    AUTHORITY.cert_pem.write_to_path(folder / "authority.pem")
    (folder / "cert.pem").write_bytes(as_notepad_saves(CERT))
    (folder / "key.pem").write_bytes(as_notepad_saves(KEY))
    (folder / "chat.jinja").write_text("{{ messages[-1].content }}")
    return folder


@pytest.fixture(scope="module")
def server(folder, tiny):
    flags = ["--tls-cert", folder / "cert.pem", "--chat-template", folder / "chat.jinja", "--threads", 1]
    with serving(folder, tiny, *flags, environment={"STOKER_TLS_KEY": folder / "key.pem"}) as server:
        yield server


@pytest.fixture
def trusted(folder, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "authority.pem"))
    monkeypatch.delenv("NODE_EXTRA_CA_CERTS", raising=False)


def test_the_sdk_gets_the_same_reply_whole_and_streamed(server, folder):
    assert server.url.startswith("https://")
    verify = ssl.create_default_context(cafile=folder / "authority.pem")
    http = openai.DefaultHttpxClient(verify=verify, trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=http) as client:
        fields = {"model": "any", "messages": user("Hi"), "max_tokens": 20, "seed": 1}
        whole = client.chat.completions.create(**fields).choices[0].message.content
        chunks = client.chat.completions.create(**fields, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole != ""


def test_plain_http_is_told_to_use_https(server):
    response = httpx.get(server.url.replace("https", "http") + "/health", trust_env=False)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "https_required")


def test_a_chat_can_be_cancelled_and_continued(server, trusted):
    client = Client(server.url, 0)
    session = Chats.remote(client, client.models()[0]).session(None)
    completion = session.chat(user("Hi"), max_tokens=60_000, ignore_eos=True)
    for frame in completion.frames():
        completion.cancel()
        reason = frame.choices[0].finish_reason
    assert reason == "aborted"
    assert list(session.chat(user("Go on"), max_tokens=1).frames())[-1].last


def test_launch_gives_the_agent_the_url_and_the_authority(server, trusted, folder):
    host, _, port = server.url.rpartition(":")
    script = run_here("launch", "claude", "--print", "--host", host, "--port", port).stdout
    assert f"ANTHROPIC_BASE_URL={server.url} " in script
    assert f"NODE_EXTRA_CA_CERTS={folder / 'authority.pem'} " in script


def test_a_command_says_why_it_cannot_reach_the_server(server):
    def failure(host):
        return error_line(run_here("launch", "claude", "--print", "--host", host))

    assert f"set --host to {server.url}" in failure(server.url.replace("https", "http"))
    assert "SSL_CERT_FILE" in failure(server.url)
    assert "write it as" in failure(server.url.replace("https", "ftp"))


def test_one_file_may_hold_the_certificate_and_the_key(tmp_path):
    (tmp_path / "both.pem").write_bytes(KEY + CERT)
    assert isinstance(load_tls(tmp_path / "both.pem", None), ssl.SSLContext)


BAD_FILES = {
    "missing certificate": ("missing", KEY, "--tls-cert", "cert.pem cannot be read: No such file"),
    "missing key": (CERT, "missing", "--tls-key", "key.pem cannot be read: No such file"),
    "no certificate": (None, KEY, "--tls-key", "needs --tls-cert"),
    "no key": (CERT, None, "--tls-cert", "name the key's file with --tls-key"),
    "swapped": (KEY, CERT, "--tls-cert", "cert.pem holds no PEM certificate"),
    "empty": (CERT, b"", "--tls-key", "key.pem holds no PEM private key"),
    "another key": (CERT, AUTHORITY.private_key_pem.bytes(), "--tls-key", "is not the key of"),
    "another algorithm": (
        CERT,
        trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes(),
        "--tls-key",
        "is not the key of",
    ),
    "encrypted": (CERT, ENCRYPTED_KEY, "--tls-key", "is encrypted"),
    "DER": (ssl.PEM_cert_to_DER_cert(CERT.decode()), KEY, "--tls-cert", "cert.pem is not a PEM file"),
    "UTF-16": (CERT, KEY.decode().encode("utf-16"), "--tls-key", "key.pem is UTF-16"),
    "one line": (CERT.replace(b"\n", b" "), KEY, "--tls-cert", "has no line feeds"),
    "truncated": (CERT[:300], KEY, "--tls-cert", "is damaged"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_named_before_any_model_is_looked_for(tmp_path, case):
    *contents, flag, cause = BAD_FILES[case]
    flags = []
    for name, content in zip(("cert", "key"), contents, strict=True):
        flags += [] if content is None else [f"--tls-{name}", tmp_path / f"{name}.pem"]
        if isinstance(content, bytes):
            (tmp_path / f"{name}.pem").write_bytes(content)
    line = error_line(run_here("serve", tmp_path / "missing.gguf", "--port", 0, *flags), status=2)
    assert flag in line
    assert cause in line
