import json
import subprocess
import sys

import pytest

from stoker.text.fim import trim_prefix
from tests.checkpoints import write_gguf
from tests.fim_models import DEEPSEEK, MARKERS, ids_of, write_fim_model
from tests.servers import COMPLETIONS, serving

STYLES = ["qwen", "starcoder", "deepseek", "codellama", "codestral"]
BEGIN, HOLE, END, BOS = DEEPSEEK
PROBE = {"n_predict": 2, "temperature": 0, "n_probs": 5}
TEXTS = {"input_prefix": "a =", "input_suffix": "\nb", "prompt": " 1"}
EXTRA = [{"filename": "x.py", "text": "c\n", "time": [1, 2]}, {"text": "d\n"}]
SNIPPET = "\n\n--- snippet ---\n\n"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("fim")
    return {style: write_fim_model(root / style, style) for style in MARKERS}


@pytest.fixture(scope="module")
def styles(folders, tmp_path_factory):
    """One model of each style, and a GGUF file whose markers only its metadata names."""
    root = tmp_path_factory.mktemp("styles")

    def name_markers(writer):
        for role, token in zip(("pre", "suf", "mid"), ids_of(folders["unknown"], *MARKERS["unknown"]), strict=True):
            writer.add_uint32(f"tokenizer.ggml.fim_{role}_token_id", token)

    named = write_gguf(folders["unknown"], root / "unknown", edit=name_markers)
    flags = "--threads", 1, "--kv-memory", "4M", "--fim-deadline-ms", 600_000
    with serving(root, *(folders[style] for style in STYLES), named, *flags) as server:
        yield server


def infill(server, model="qwen", **fields):
    response = server.post("/infill", model=model, **TEXTS | fields)
    assert response.status_code == 200, response.text
    return response.json()


def assert_prompt(server, folders, style, parts, **fields):
    """Logprobs are exact, so they are equal only if the prompts are."""
    ids = ids_of(folders[style], *parts)
    served = infill(server, style, **PROBE, ignore_eos=True, **fields)
    expected = server.post("/completion", model=style, prompt=ids, **PROBE, ignore_eos=True).json()
    assert served["tokens_evaluated"] == len(ids)
    assert served["completion_probabilities"] == expected["completion_probabilities"]


@pytest.mark.parametrize(
    ("style", "mode", "parts"),
    [
        ("qwen", None, ["<|fim_prefix|>", "a =", "<|fim_suffix|>", "\nb", "<|fim_middle|>", " 1"]),
        ("qwen", "spm", ["<|fim_prefix|>", "<|fim_suffix|>", "\nb", "<|fim_middle|>", "a = 1"]),
        ("starcoder", "psm", ["<fim_prefix>", "a =", "<fim_suffix>", "\nb", "<fim_middle>", " 1"]),
        ("starcoder", "spm", ["<fim_prefix>", "<fim_suffix>", "\nb", "<fim_middle>", "a = 1"]),
        ("deepseek", None, [BOS, BEGIN, "a =", HOLE, "\nb", END, " 1"]),
        ("codellama", None, ["<s>", "▁<PRE>", " a =", "▁<SUF>", "\nb", "▁<MID>", " 1"]),
        ("codellama", "spm", ["<s>", "▁<PRE>", "▁<SUF>", "\nb", "▁<MID>", " a = 1"]),
        ("codestral", None, ["<s>", "[SUFFIX]", "\nb", "[PREFIX]", " a = 1"]),
        ("unknown", None, ["<left>", "a =", "<right>", "\nb", "<gap>", " 1"]),
    ],
)
def test_prompt_of_each_style(styles, folders, style, mode, parts):
    assert_prompt(styles, folders, style, parts, fim_mode=mode)


@pytest.mark.parametrize(
    ("style", "parts"),
    [
        ("qwen", ["<|repo_name|>", "myproject\n", "<|file_sep|>", "x.py\nc\n", "<|file_sep|>", "tmp\nd\n",
                  "<|file_sep|>", "filename\n", "<|fim_prefix|>", "a =", "<|fim_suffix|>", "\nb", "<|fim_middle|>"]),
        ("starcoder", ["<repo_name>", "myproject", "<file_sep>", "x.py\nc\n", "<file_sep>", "tmp\nd\n",
                       "<file_sep>", "<fim_prefix>", "filename\na =", "<fim_suffix>", "\nb", "<fim_middle>"]),
        ("deepseek", [BOS, f"{SNIPPET}c\n{SNIPPET}d\n", BEGIN, "a =", HOLE, "\nb", END]),
    ],
)  # fmt: skip
def test_extra_chunks_come_first(styles, folders, style, parts):
    assert_prompt(styles, folders, style, parts, input_extra=EXTRA, prompt="")


@pytest.mark.parametrize(("style", "text"), [("qwen", "<|fim_middle|></s>"), ("starcoder", "<fim_middle><file_sep>")])
def test_client_text_stays_text(styles, style, text):
    def count(text):
        fields = dict.fromkeys(TEXTS, text) | {"input_extra": [{"filename": text, "text": text}]}
        return infill(styles, style, n_predict=0, **fields)["tokens_evaluated"]

    assert count(text) == count("x" * len(text))


@pytest.mark.parametrize(
    ("style", "end"), [("qwen", "<|file_sep|>"), ("starcoder", "<file_sep>"), ("codellama", "▁<EOT>")]
)
def test_an_end_marker_ends_the_middle(styles, folders, style, end):
    reply = infill(styles, style, n_predict=5, logit_bias=[[*ids_of(folders[style], end), 100]])
    assert (reply["content"], reply["stop_type"], reply["tokens_predicted"]) == ("", "eos", 1)


def test_suffix_gives_the_same_middle_on_every_route(styles):
    middle = infill(styles, prompt="", n_predict=6, temperature=0)
    fields = {"model": "qwen", "prompt": "a =", "suffix": "\nb"}
    openai = styles.post(COMPLETIONS, **fields, max_tokens=6, temperature=0).json()
    assert openai["choices"][0]["text"] == middle["content"]
    assert openai["stoker"]["fim"] == {"cached": True, "expired": False, "served_by": "qwen"}
    ollama = styles.post("/api/generate", **fields, stream=False, options={"num_predict": 6, "temperature": 0}).json()
    assert ollama["response"] == middle["content"]


def test_only_repeatable_replies_are_cached(styles):
    def twice(**fields):
        return [infill(styles, input_prefix="cache", **{"n_predict": 4, "ignore_eos": True} | fields) for _ in range(2)]

    for fields in ({"temperature": 0}, {"seed": 3}, {"seed": 4}, {"seed": 4, "n_predict": 3}):
        first, second = twice(return_tokens=True, **fields)
        assert [reply["stoker"]["fim"]["cached"] for reply in (first, second)] == [False, True]
        assert (first["content"], first["tokens"]) == (second["content"], second["tokens"])
        assert second["timings"]["prompt_n"] == 0
    for fields in ({}, {"seed": -1}, {"temperature": 0, "n_predict": 0}):
        assert not twice(**fields)[1]["stoker"]["fim"]["cached"]


def window(first):
    return "".join(f"{number}\n" for number in range(first, first + 256))


def test_a_long_prefix_keeps_its_start_as_the_window_slides(styles):
    first, second = (infill(styles, input_prefix=window(line), n_predict=1) for line in (1, 2))
    omitted = first["stoker"]["fim"]["omitted_lines"]
    assert second["stoker"]["fim"]["omitted_lines"] == omitted - 1 > 0
    (warning,) = first["stoker"]["warnings"]
    assert (warning["code"], warning["param"], first["truncated"]) == ("truncated_input", "input_prefix", False)
    assert f" {omitted} " in warning["message"]
    assert second["tokens_cached"] > 700 > 48 > second["timings"]["prompt_n"]

    whole = styles.post(COMPLETIONS, model="qwen", prompt=window(1), suffix="\nb 1", max_tokens=1).json()
    left_out = "".join(window(1).splitlines(keepends=True)[:omitted])
    assert whole["usage"]["prompt_tokens"] == first["tokens_evaluated"] + len(left_out)
    assert not whole["stoker"].get("warnings")


def test_a_stored_reply_has_the_warnings_of_the_present_request(styles):
    trimmed, omitted = trim_prefix(window(0))
    replies = [infill(styles, input_prefix=text, n_predict=1, seed=9)["stoker"] for text in (window(0), trimmed) * 2]
    assert [reply["fim"]["cached"] for reply in replies] == [False, True, True, True]
    assert [reply["fim"].get("omitted_lines") for reply in replies] == [omitted, None] * 2
    assert [len(reply.get("warnings", ())) for reply in replies] == [1, 0] * 2


def test_a_stored_reply_keeps_the_warnings_that_follow_from_its_prompt(styles, folders):
    ending = [[*ids_of(folders["qwen"], "<|file_sep|>"), 100]]
    first, second = (infill(styles, n_predict=5000, logit_bias=ending, seed=9)["stoker"] for _ in range(2))
    assert (second["fim"]["cached"], second["warnings"]) == (True, first["warnings"])
    assert [warning["code"] for warning in second["warnings"]] == ["lowered_value"]


def test_a_stored_reply_reports_progress_only_on_request(styles):
    def reports(**fields):
        text = styles.post("/infill", model="qwen", **TEXTS, stream=True, n_predict=1, seed=10, **fields).text
        events = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: ")]
        return [(one["cache"], one["processed"]) for event in events if (one := event.get("prompt_progress"))]

    assert [reports(return_progress=True), reports(), reports(return_progress=True)] == [[(0, 10)], [], [(10, 10)]]


def test_llama_vim(styles):
    shared = {"id_slot": 0, "cache_prompt": True, "t_max_prompt_ms": 1, "input_extra": [{"text": "warm " * 30}]}
    empty = dict.fromkeys(TEXTS, "")
    assert infill(styles, **shared, **empty, n_predict=0, samplers=[], t_max_predict_ms=1, response_fields=[""]) == {}
    wanted = ["content", "timings/prompt_n", "timings/predicted_ms", "truncated", "tokens_cached"]
    sampling = {"top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"], "stop": [], "n_indent": 0}
    reply = infill(styles, **shared, **sampling, n_predict=4, t_max_predict_ms=250, response_fields=[*wanted, "no/ne"])
    assert list(reply) == wanted
    assert reply["tokens_cached"] >= 150 > 40 > reply["timings/prompt_n"]
    assert "Ignoring" not in styles.log


def test_several_completions_come_as_an_array(styles):
    replies = infill(styles, n_cmpl=3, n_predict=6, seed=1, ignore_eos=True, return_tokens=True)
    assert [reply["index"] for reply in replies] == [0, 1, 2]
    assert len({tuple(reply["tokens"]) for reply in replies}) == 3


@pytest.mark.parametrize(
    ("limit", "content"),
    [({"n_indent": 2}, "a\n  b\n\t\tc\n "), ({"t_max_predict_ms": 1e-9}, "a"), ({}, "a\n  b\n\t\tc\n d\ne")],
)
def test_line_limits(styles, limit, content):
    replies = infill(styles, grammar='root ::= "a\\n  b\\n\\t\\tc\\n d\\ne"', n_cmpl=2, **limit)
    assert [(one["content"], one["stop_type"]) for one in replies] == [(content, "limit" if limit else "eos")] * 2


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"input_prefix": "x" * 1024}, "prompt", "context_length_exceeded"),
        ({"input_extra": [{"text": "x" * 100_000}]}, "prompt", "context_length_exceeded"),
        ({"input_suffix": None}, "input_suffix", "missing_required_parameter"),
        ({"input_prefix": 7}, "input_prefix", "invalid_value"),
        ({"input_extra": [{"filename": "a"}]}, "input_extra", "invalid_value"),
        ({"fim_mode": "msp"}, "fim_mode", "invalid_value"),
        ({"model": "codestral", "fim_mode": "psm"}, "fim_mode", "unsupported_parameter"),
    ],
)
def test_refusals(styles, fields, param, code):
    response = styles.post("/infill", **{"model": "qwen"} | TEXTS | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["code"]) == (400, param, code)


def test_a_model_without_markers_is_refused(server):
    for response in (server.post("/infill", **TEXTS, stream=True), server.post(COMPLETIONS, prompt="a", suffix="b")):
        assert (response.status_code, response.json()["error"]["code"]) == (400, "fim_unsupported")


def test_a_dedicated_model_with_a_deadline(folders, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_FIM_DEADLINE_MS", "1")
    flags = "--fim-model", folders["qwen"], "--max-running", 1, "--threads", 1, "--kv-memory", "4M"
    with serving(tmp_path, folders["unknown"], *flags, "--max-queue", 2000) as server:
        assert [model.id for model in server.client.models.list()] == ["unknown", "qwen"]
        assert server.post("/completion", model="any", prompt="a", n_predict=1).json()["model"] == "unknown"

        # This stream uses up --max-running while it is open.
        busy = {"model": "qwen", "prompt": "a", "n_cmpl": 1000, "ignore_eos": True, "stream": True}
        above_fim = {"x-stoker-priority": "interactive"}
        with server.http.stream("POST", "/completion", json=busy, headers=above_fim) as stream:
            assert stream.status_code == 200
            replies = [infill(server, name, temperature=0) for name in ("unknown", "any")]
        for reply in replies:
            assert (reply["content"], reply["stop_type"], reply["model"]) == ("", "limit", "qwen")
            assert reply["stoker"]["fim"] == {"cached": False, "expired": True, "served_by": "qwen"}
        assert not infill(server, n_predict=0)["stoker"]["fim"]["expired"]


def test_a_dedicated_model_needs_markers(folders):
    model = str(folders["unknown"])
    command = [sys.executable, "-m", "stoker", "serve", model, "--fim-model", model, "--port", "0"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert ended.returncode == 1
    assert "unknown cannot be the FIM model" in ended.stderr
    assert "Traceback" not in ended.stderr
