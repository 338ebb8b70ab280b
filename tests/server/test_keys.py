"""Named API keys: what each may do, see and use."""

import re
from contextlib import ExitStack, closing

import anthropic
import ollama
import openai
import pytest

from stoker.client.server import Client
from stoker.errors import StokerError
from stoker.generation.request.types import SchedulingOptions
from stoker.server import rate_limits
from stoker.server.config import read_config
from stoker.server.keys import Key
from stoker.server.rate_limits import RateLimiter, RateLimitError
from tests.servers import CHAT, COMPLETIONS, ENDLESS, Clients, read_until, serving, team_flags, user, wait_until

CONFIG = """
[keys.ann]
key = "ann-secret"
[keys.bob]
key_env = "BOBS_KEY"
[keys.ops]
key = "ops-secret"
admin = true
[keys.ci]
key = "ci-secret"
max_priority = "background"
max_running = 1
[keys.thrifty]
key = "thrifty-secret"
tokens_per_minute = 10
[keys.deaf]
key = "deaf-secret"
tokens_per_minute = 100
[keys.left]
key = "left-secret"
share_cache = true
[keys.right]
key = "right-secret"
share_cache = true
"""


@pytest.fixture(scope="module")
def root(tiny, tmp_path_factory):
    """The server, with clients that send its `--api-key`."""
    folder = tmp_path_factory.mktemp("keys")
    environment = {"BOBS_KEY": "bob-secret\n", "STOKER_HOME": folder / "home"}
    with serving(folder, tiny, *team_flags(folder, CONFIG), key="root-secret", environment=environment) as server:
        yield server
    assert "-secret" not in server.log


@pytest.fixture(scope="module")
def team(root):
    names = re.findall(r"keys\.(\w+)", CONFIG)
    with ExitStack() as stack:
        yield {name: stack.enter_context(closing(Clients(root.url, f"{name}-secret"))) for name in names} | {"": root}


def test_each_key_opens_the_server_and_is_named_in_the_log(root, team):
    for clients in team.values():
        assert clients.client.models.list().data
        clients.http.get("/v1/sessions").raise_for_status()
    wait_until(lambda: "key=bob" in root.log)
    for wrong in ("ann", "", "ann-secret2"):
        assert root.http.get("/v1/models", headers={"x-api-key": wrong}).status_code == 401


@pytest.mark.parametrize(("owner", "other"), [("ann", "bob"), ("ann", "ops"), ("ann", ""), ("", "ops")])
def test_a_key_sees_only_its_own_sessions_and_responses(team, owner, other):
    owner, other = team[owner], team[other]
    session = owner.post("/v1/sessions").json()["id"]
    owner.post(COMPLETIONS, prompt="mine", max_tokens=1, session={"id": session}).raise_for_status()
    response = owner.client.responses.create(model="any", input="mine", max_output_tokens=2)
    item = owner.client.responses.input_items.list(response.id).data[0].id

    assert not {session, response.id} & {one["id"] for one in other.http.get("/v1/sessions").json()["data"]}
    attempts = [
        other.http.get("/v1/sessions", params={"after": session}),
        other.post(COMPLETIONS, prompt="a", session={"id": session}),
        other.post(CHAT, messages=user("a"), session={"id": response.id}),
        other.post(f"/v1/sessions/{session}/fork"),
        other.post("/v1/responses", input=[{"type": "item_reference", "id": item}]),
        other.http.get(f"/v1/responses/{response.id}/input_items"),
        *(other.http.request(method, f"/v1/sessions/{session}") for method in ("GET", "DELETE")),
        *(other.http.request(method, f"/v1/responses/{response.id}") for method in ("GET", "DELETE")),
    ]
    assert [attempt.status_code for attempt in attempts] == [404] * len(attempts)
    continued = other.post("/v1/responses", input="a", previous_response_id=response.id)
    assert continued.json()["error"]["code"] == "previous_response_not_found"
    assert len(owner.http.get(f"/v1/sessions/{session}").json()["turns"]) == 1
    assert owner.client.responses.retrieve(response.id).id == response.id


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ("ann", "ann", True),
        ("left", "right", True),
        ("ann", "bob", False),
        ("ann", "left", False),
        ("left", "ann", False),
        ("", "left", False),
        ("bob", "", False),
    ],
)
def test_keys_share_cached_prefixes_only_if_both_say_so(team, first, second, shared):
    prompt = f"{first} then {second} ".ljust(100, "x")
    replies = [team[name].complete(prompt, max_tokens=4, seed=1) for name in (first, second)]
    assert (replies[1].usage.prompt_tokens_details.cached_tokens > 0) == shared
    assert replies[0].choices[0].text == replies[1].choices[0].text
    infills = [
        team[name].post(COMPLETIONS, prompt=prompt, suffix="b", max_tokens=2, seed=1) for name in (first, second)
    ]
    assert infills[1].json()["stoker"]["fim"]["cached"] == shared


def test_a_salt_still_divides_a_keys_own_cache(team):
    warm = [team["ann"].post(COMPLETIONS, prompt="s" * 99, max_tokens=1, cache_salt=salt) for salt in "aba"]
    assert [reply.headers["x-stoker-warm"] for reply in warm] == ["0", "0", "96"]


def test_loading_unloading_and_metrics_need_an_admin(team):
    ann, ops = team["ann"], team["ops"]
    refused = [
        ann.http.get("/metrics"),
        ann.post("/v1/models/load"),
        ann.post("/v1/models/unload"),
        ann.post("/api/embed", input=[]),
    ]
    assert [(one.status_code, "needs an admin key" in one.text) for one in refused] == [(403, True)] * 4
    for keep_alive in (None, 0):
        with pytest.raises(ollama.ResponseError, match="needs an admin key"):
            ann.ollama.generate("any", keep_alive=keep_alive)

    served = ann.post("/api/generate", prompt="a", keep_alive=0, stream=False, options={"num_predict": 1})
    assert [warning["param"] for warning in served.json()["stoker"]["warnings"]] == ["keep_alive"]
    model = ops.post("/v1/models/load").json()
    assert (model["status"], model["expires_at"], ops.metric("engine_up")) == ("loaded", None, 1)


def test_stokers_own_commands_need_no_admin(root):
    client = Client(root.url, 0, "ann-secret")
    assert client.load(client.models()[0]).max_model_len == 65536


def test_a_key_runs_only_so_many_requests_at_its_own_priority(root, team):
    ci = team["ci"]
    with ci.open(**ENDLESS) as stream:
        read_until(stream, b"data:")
        wait_until(lambda: root.metric("requests_running", priority="background") == 1)
        with pytest.raises(anthropic.RateLimitError, match="max_running of 1") as refusal:
            ci.anthropic.messages.create(model="any", messages=user("a"), max_tokens=1)
        assert refusal.value.response.headers["retry-after"] == "1"
        assert ci.client.models.list().data
        assert team["ann"].complete("a", max_tokens=1)
    body, headers = {"prompt": "a", "max_tokens": 1}, {"x-stoker-priority": "interactive"}
    wait_until(lambda: ci.http.post(COMPLETIONS, json=body).is_success)
    assert ci.post(COMPLETIONS, prompt="a", top_p=7).status_code == 400  # A refusal frees its place too.
    lowered = ci.http.post(COMPLETIONS, json=body, headers=headers)
    (warning,) = lowered.json()["stoker"]["warnings"]
    assert warning["message"] == "x-stoker-priority was lowered to this key's max_priority, background"
    assert "warnings" not in team["ann"].http.post(COMPLETIONS, json=body, headers=headers).json()["stoker"]


def test_a_key_that_has_used_its_tokens_is_told_how_long_to_wait(team):
    thrifty = team["thrifty"]
    assert thrifty.complete("a" * 60, max_tokens=50, extra_body={"ignore_eos": True}).usage.total_tokens == 110
    with pytest.raises(openai.RateLimitError, match="tokens_per_minute of 10") as refusal:
        thrifty.complete("a", max_tokens=1, stream=True)
    assert refusal.value.code == "rate_limit_exceeded"
    assert 540 < int(refusal.value.response.headers["retry-after"]) <= 600  # The 100 extra tokens take 10 minutes.


def test_tokens_count_even_if_their_client_never_reads_them(root, team):
    before = root.metric("computed_tokens_total")
    with team["deaf"].open(**ENDLESS):
        wait_until(lambda: root.metric("computed_tokens_total") > before + 300)
    wait_until(lambda: team["deaf"].post(COMPLETIONS, prompt="a", max_tokens=0).status_code == 429, seconds=10)


def test_the_bucket_refills_but_holds_only_one_minute(monkeypatch):
    now = 1000.0
    monkeypatch.setattr(rate_limits, "monotonic", lambda: now)
    limiter = RateLimiter(Key("ann", "secret", tokens_per_minute=60))

    def wait():
        try:
            with limiter.admit():
                return 0
        except RateLimitError as error:
            return error.retry_after

    limiter.charge(59)
    assert wait() == 0
    limiter.charge(11)
    assert wait() == 10
    now += 10
    assert wait() == 0
    now += 3600
    limiter.charge(65)
    assert wait() == 5


@pytest.mark.parametrize(
    ("ceiling", "given", "priority"),
    [
        ("interactive", None, None),
        ("completion", None, None),
        ("completion", "interactive", "completion"),
        ("agent", None, "agent"),  # Fill-in-the-middle would otherwise get `completion`.
        ("agent", "background", "background"),
        ("background", None, "background"),
    ],
)
def test_the_ceiling_only_ever_lowers_a_priority(ceiling, given, priority):
    assert Key("ann", "secret", max_priority=ceiling).restrict(SchedulingOptions(given, "")).priority == priority


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[keys.a]", "keys.a needs either key or key_env"),
        ('[keys.a]\nkey = "hush"\nkey_env = "HOME"', "keys.a needs either key or key_env"),
        ('[keys.a]\nkey_env = "hush"', "keys.a.key_env: the variable is not set"),
        ('[keys.a]\nkey_env = "EMPTY_KEY"', "keys.a.key_env: the variable is empty"),
        ('[keys.a]\nkey = " "', "keys.a.key is empty"),
        ('[keys.a]\nkey = "hush\u200b"', "keys.a.key holds a control or invisible character"),
        ('[keys.a]\nkey = "hush\u00e9"', "keys.a.key is not ASCII"),
        ("[keys.a]\nkey = 1234", "keys.a.key: "),
        ('[keys.a]\nkey = "hush"\n[keys.b]\nkey = "hush"', "keys.b has the same key as keys.a"),
        ('[keys.a]\nkey = "root"', "keys.a has the same key as --api-key"),
        ('[keys.a]\nkey = "hush"\nadmin = "no"', "keys.a.admin: "),
        ('[keys.a]\nkey = "hush"\nmax_running = 0', "keys.a.max_running: "),
        ('[keys.a]\nkey = "hush"\nmax_priority = "high"', "one of interactive, completion, agent, background"),
        ('[keys.a]\nkey = "hush"\ntokens_per_min = 1', "did you mean tokens_per_minute?"),
        ('[keys.a.b]\nkey = "hush"', "a name with a dot needs quotes"),
        ('[keys.""]\nkey = "hush"', "a key's name cannot be empty"),
        ('[keys."a\\nb"]\nkey = "hush"', "a key's name has"),
        ('[keys]\na = "hush"', "keys.a must be a table"),
    ],
)
def test_a_mistake_in_a_key_is_named_without_its_secret(tmp_path, monkeypatch, text, words):
    monkeypatch.setenv("EMPTY_KEY", "")
    (file := tmp_path / "stoker.toml").write_text(text, encoding="utf-8")
    with pytest.raises(StokerError, match=re.escape(words)) as error:
        read_config(file, "root")
    assert "hush" not in str(error.value)
