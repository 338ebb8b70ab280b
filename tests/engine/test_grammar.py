"""Grammars and thinking budgets, on a tiny model with random weights and a real vocabulary."""

import concurrent.futures
import itertools
import json
import re
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
from msgspec import structs

from stoker.engine.engine import Engine
from stoker.engine.grammar.compiler import Compilation, GrammarCompiler
from stoker.engine.grammar.state import ReasoningBudget, compute_mask
from stoker.engine.speculation.loading import load_with_speculator
from stoker.engine.speculation.lookup import LookupDrafter
from stoker.engine.speculation.speculator import Speculator
from stoker.models.reader import open_checkpoint
from stoker.models.tokenizers.gguf import gguf_tokenizer
from stoker.models.tokenizers.loading import folder_tokenizer
from stoker.options import EngineOptions
from stoker.protocol.request import ReasoningMarkers
from tests.checkpoints import write_tiny
from tests.engine.driving import Outcome, request, resumed, run, run_one
from tests.engine.fake_runtime import FakeRuntime
from tests.kernels.reference.sampling import unpacked
from tests.models.vocabularies import sentencepiece_metadata

PERSON = {
    "type": "object",
    "properties": {"full_name_of_person": {"type": "string", "maxLength": 12}, "is_a_night_owl": {"type": "boolean"}},
    "required": ["full_name_of_person", "is_a_night_owl"],
    "additionalProperties": False,
}


class TinyModel:
    def __init__(self, folder, tokenizer, vocab_size):
        self.tokenizer = tokenizer
        self._checkpoint = open_checkpoint(write_tiny(folder, vocab_size=vocab_size, tie_word_embeddings=True))
        self.grammars = GrammarCompiler(lambda: tokenizer, vocab_size, frozenset({2}))

    def engine(self, speculate="off", **scheduling):
        options = EngineOptions(speculate=speculate, kv_memory=1 << 22)
        runtime, speculator = load_with_speculator(self._checkpoint, options)
        return Engine(runtime, frozenset({2}), speculator, grammars=self.grammars, **scheduling)

    def run(self, max_tokens=80, **sampling):
        return run_one(self.engine(), request("a", [5, 6], max_tokens, **sampling))

    def text(self, outcome):
        return b"".join(self.tokenizer.token_bytes(token) for token in outcome.tokens if token != 2).decode()


@pytest.fixture(scope="module")
def model(small_model_path, tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp("tiny"), folder_tokenizer(small_model_path), 49160)


def test_a_schema_is_enforced_with_the_same_bits_under_drafts_batching_and_resuming(model):
    requests = [request(f"r{seed}", [5, 6], 80, json_schema=json.dumps(PERSON), seed=seed) for seed in range(4)]
    alone = {one.rid: run_one(model.engine(), one) for one in requests}
    drafted = run(model.engine("lookup"), [*requests, request("free", [7], 30)])
    for one in requests:
        whole = alone[one.rid]
        jsonschema.validate(json.loads(model.text(whole)), PERSON)
        assert (drafted[one.rid], whole.finish) == (whole, {"type": "stop"})
        assert drafted[one.rid].speculation["accepted"] > 8
    for cut in range(1, len(whole.tokens), 2):
        assert run_one(model.engine(), resumed(one, whole.tokens[:cut])).scores == whole.scores[cut:]


@pytest.mark.parametrize(
    ("field", "grammar", "pattern"),
    [
        ("regex", r"[a-c]{3}-\d\d", r"[a-c]{3}-\d\d"),
        ("ebnf", 'root ::= "yes" | "no" [0-9]', r"yes|no\d"),
        ("ebnf", 'start: "a" <[1]> "🦉"', r"a<\|im_start\|>🦉"),
        ("regex", r"<\|im_end\|>", r"<\|im_end\|>"),
    ],
)
def test_each_kind_of_grammar_is_enforced(model, field, grammar, pattern):
    outcome = model.run(**{field: grammar}, ignore_eos=True, min_tokens=50)
    assert re.fullmatch(pattern, model.text(outcome))
    assert outcome.finish == {"type": "stop"}


def test_whitespace_is_bounded_even_with_a_large_bias(model):
    (newline,) = model.tokenizer.encode("\n")
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    text = model.text(model.run(json_schema=json.dumps(schema), logit_bias={newline: 100}))
    assert (json.loads(text), max(map(len, re.findall(r"\s+", text)))) == ({"a": 1}, 4)


@pytest.mark.parametrize(
    ("field", "grammar"),
    [
        ("json_schema", "{"),
        ("json_schema", "[]"),
        ("json_schema", '{"$ref": "#/$defs/none"}'),
        ("regex", "(ab"),
        ("ebnf", "start: missing"),
        ("ebnf", "root ::= ("),
        ("ebnf", ""),
        ("ebnf", "start: <[900000]>"),
    ],
)
def test_a_grammar_that_does_not_compile_is_refused_by_name(model, field, grammar):
    outcome = model.run(**{field: grammar})
    assert (outcome.tokens, outcome.finish["status_code"], outcome.finish["param"]) == ([], 400, field)


def test_a_request_whose_grammar_is_compiling_can_be_aborted(model):
    engine = model.engine()
    assert engine.add(request("a", [5], regex="a+")) == []
    assert [output.finish_reason for output in engine.abort(["a"]) + engine.step()] == ["abort"]
    assert engine.idle


def test_forced_text_gets_no_sentencepiece_space(tmp_path):
    model = TinyModel(tmp_path, gguf_tokenizer(sentencepiece_metadata()), 280)
    assert model.text(model.run(regex="owl hi🦉")) == "owl hi🦉"


@pytest.mark.parametrize("grammar", [None, 'start: thought "\\n" ("yes" | "no")\nthought[lazy]: /(.|\\n)*<\\/think>/'])
@pytest.mark.parametrize("budget", [0, 3])
def test_a_spent_budget_forces_the_closing_marker(model, grammar, budget):
    closing = model.tokenizer.encode("</think>\n")
    markers = ReasoningMarkers("<think>", "</think>", opened=True, closing_ids=closing)
    one = request("a", [5], 20, thinking_budget=budget, ebnf=grammar, reasoning=markers)
    outcome = run_one(model.engine(), one)
    assert outcome.tokens[budget : budget + len(closing)] == closing
    assert grammar is None or model.text(outcome).endswith(("</think>\nyes", "</think>\nno"))
    assert run_one(model.engine("lookup"), one) == outcome


@pytest.mark.parametrize(
    ("pieces", "forced"),
    [
        ([b"\n", b"<th", b"ink>\n", b"a"], False),
        ([b"\n", b"<th", b"ink>\n", b"a", b"b"], True),
        ([b"<think>", b"a", b"\xf0\x9f"], False),
        ([b"<think>", b"a", b"\xf0\x9f", b"\xa6\x89"], True),
        ([b"<think>", b"</th", b"ink>", b"a", b"b"], False),
        ([b"Say", b"<think>", b"a", b"b", b"c"], False),
    ],
)
def test_only_opened_and_unclosed_reasoning_counts(pieces, forced):
    budget = ReasoningBudget(2, ReasoningMarkers("<think>", "</think>", opened=False, closing_ids=[9]))
    for piece in pieces:
        budget.accept(1, piece)
    assert budget.forced == [9] * forced


def test_the_mask_applies_right_after_a_closing_marker_inside_a_draft(model):
    thought = model.tokenizer.encode("hm</think>")
    wrong = model.tokenizer.encode("Sure")
    script = [5, *thought, *wrong, *wrong]

    class Scripted(FakeRuntime):
        """Its logits follow the script. The prompt holds the script too, so prompt lookup drafts it."""

        def logits(self, tokens):
            return np.arange(49160) == script[len(tokens) % len(script)]

    runtime = Scripted(can_truncate=True)
    runtime.capabilities = replace(runtime.capabilities, vocab_size=49160)
    speculator = Speculator(LookupDrafter(), always_draft=True, clock=itertools.count().__next__)
    grammar = 'start: thought %json {"const": 4}\nthought[lazy]: /(.|\\n)*<\\/think>/'
    one = request("a", script * 3 + [5], 12, ebnf=grammar, temperature=0)
    outcome = run_one(Engine(runtime, frozenset({2}), speculator, grammars=model.grammars), one)
    assert model.text(outcome) == "hm</think>4"
    assert outcome.speculation["accepted"] >= len(thought) - 1


def constant(value):
    return {"type": "const_string", "value": value}


def tag(begin, content, end):
    return {"begin": begin, "content": content, "end": end}


DIGIT = {"type": "regex", "pattern": r"^\d/?$"}
FLAG = {"type": "json_schema", "json_schema": {"type": "boolean"}}
CALLS = {"type": "triggered_tags", "triggers": ["<f="], "tags": [tag("<f=a>", DIGIT, "</f>"), tag("<f=b>", FLAG, "!")]}


@pytest.mark.parametrize(
    ("form", "valid", "invalid"),
    [
        ({"type": "sequence", "elements": [constant("é\n"), DIGIT]}, ["é\n1", "é\n1/"], ["é\n", "1"]),
        ({"type": "or", "elements": [constant("a"), FLAG]}, ["a", "true"], ["b"]),
        (CALLS, ["hi", "a<f=a>1</f> b <f=b>true! c"], ["<f=c>", "x<f=a>y</f>", "<f=a>1"]),
        (CALLS | {"at_least_one": True, "stop_after_first": True}, ["<f=b>true!"], ["hi", "<f=b>true! c"]),
        (
            {"type": "tags_with_separator", "tags": [tag("[", DIGIT, "]")], "separator": ","},
            ["", "[1],[2]"],
            ["[1][2]"],
        ),
        (
            {"type": "tag", **tag("<|im_start|>", {"type": "any_text"}, "end")},
            ["<|im_start|>a end"],
            ["<|im_start|>end end"],
        ),
        (None, ["x<f=b>true!"], ["x<f=b>1!"]),
    ],
)
def test_a_structural_tag_allows_only_matching_replies(model, form, valid, invalid):
    older = {"structures": [{"begin": "<f=b>", "schema": {"type": "boolean"}, "end": "!"}], "triggers": ["<f="]}
    text = json.dumps({"type": "structural_tag", **({"format": form} if form else older)})

    def allows(reply):
        one = request("a", [], structural_tag=text)
        grammar, *_ = Compilation(model.grammars, one.grammar).prepare(one).result()
        for token in model.tokenizer.encode(reply):
            if grammar.complete or not unpacked(grammar.allowed, token + 1)[token]:
                return False
            grammar.advance(token)
            grammar.wait()
        return grammar.complete or bool(unpacked(grammar.allowed, 3)[2])

    assert [reply for reply in valid + invalid if allows(reply)] == valid


@pytest.mark.parametrize(
    ("form", "named"),
    [
        ({"type": "qwen_xml_parameter", "json_schema": {}}, "qwen_xml_parameter"),
        ({"type": "any_text", "excludes": ["a"]}, "excludes"),
        ({"type": "sequence", "elements": [CALLS, constant("a")]}, "triggered_tags"),
    ],
)
def test_a_structural_tag_that_cannot_be_expressed_is_refused_by_name(model, form, named):
    finish = model.run(structural_tag=json.dumps({"type": "structural_tag", "format": form})).finish
    assert finish["param"] == "structural_tag"
    assert named in finish["message"]


@pytest.mark.parametrize("stops", [["z wor"], ["x", "z wor"]])
def test_the_engine_matches_the_stop_strings_of_a_frontend_that_sends_them(model, stops):
    outcome = model.run(regex="oz world, and more", stop=stops)
    assert outcome.finish == {"type": "stop", "matched": "z wor"}
    assert model.text(outcome) in ("oz wor", "oz worl", "oz world")


def test_a_long_chain_of_references_does_not_overflow_the_stack(model):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(6000)} | {"d6000": {"const": 7}}
    assert model.text(model.run(json_schema=json.dumps({"$ref": "#/$defs/d0", "$defs": links}))) == "7"
    assert "the limit is 1,048,576" in model.run(regex="a" * (2**20 + 1)).finish["message"]


def test_a_long_forced_text_begins_with_its_usual_tokens(model):
    text = "Owls hunt at night " * 400
    assert model.run(max_tokens=6, regex=text).tokens == model.tokenizer.encode(text)[:6]


def test_a_panic_in_the_compiler_ends_only_its_request(model, monkeypatch):
    class Panic(BaseException):
        pass

    def panic(*_):
        raise Panic

    monkeypatch.setattr(model.grammars, "_matcher", panic)
    outcomes = run(model.engine(), [request("a", [5], regex="a"), request("b", [5], ignore_eos=True)])
    assert [outcomes[rid].finish["type"] for rid in "ab"] == ["abort", "length"]


def test_without_markers_a_budget_counts_between_think_tags(model, tmp_path):
    assert model.run(thinking_budget=2).finish["param"] == "thinking_budget"  # This model has no such tokens.
    metadata = sentencepiece_metadata()
    opening, closing = 273, 274  # the last two pieces
    metadata["tokenizer.ggml.tokens"][opening:] = ["<think>", "</think>"]
    metadata["tokenizer.ggml.token_type"][opening:] = [4, 4]
    reasoning_model = TinyModel(tmp_path, gguf_tokenizer(metadata), 280)
    letter = 3 + ord("a")

    def reply(prompt):
        one = request("a", prompt, 4, thinking_budget=2, logit_bias={letter: 50})
        return run_one(reasoning_model.engine(), one).tokens

    assert reply([letter, opening]) == [letter, letter, closing, letter]
    assert reply([letter]) == [letter] * 4


def choices(count, **fields):
    first = request("", [5, 6], 80, **fields)
    return [structs.replace(first, rid=f"r{n}", seed=n, more_choices=n < count - 1) for n in range(count)]


@pytest.fixture
def compiled(model, monkeypatch):
    """Records each compilation. That of a grammar with the word "held" waits for `release`."""
    calls = SimpleNamespace(sources=[], release=threading.Event())
    matcher = model.grammars._matcher

    def record(source):
        calls.sources.append(source)
        assert "held" not in source or calls.release.wait(60)
        return matcher(source)

    monkeypatch.setattr(model.grammars, "_matcher", record)
    yield calls
    calls.release.set()


@pytest.mark.parametrize("fields", [{"regex": "(owl|[a-f]{2,9}) hoots"}, {"regex": "(ab"}])
def test_the_choices_of_a_request_compile_once_and_equal_their_solo_runs(model, compiled, fields):
    requests = choices(4, **fields)
    together = run(model.engine("lookup"), requests)
    assert len(compiled.sources) == 1
    assert together == {one.rid: run_one(model.engine(), one) for one in requests}


def finish(engine, rid):
    """Steps until this request ends, without waiting for any thread."""
    outcome = Outcome()
    deadline = time.monotonic() + 60
    while outcome.finish is None:
        assert time.monotonic() < deadline
        for output in engine.step():
            if output.rid == rid:
                outcome.add(output)
    return outcome


def test_slow_compilations_do_not_hold_up_another_request(model, compiled):
    engine = model.engine()
    for n in range(8):
        engine.add(request(f"slow{n}", [5], regex=f"held{n}"))
    engine.add(request("quick", [5], regex="owl"))
    assert model.text(finish(engine, "quick")) == "owl"
    assert len(engine.abort(list(engine.live))) == 8


def test_a_slow_mask_delays_only_its_own_request_and_changes_no_bits(model, monkeypatch):
    slow = request("slow", [5, 6], 80, json_schema=json.dumps(PERSON))
    expected = run_one(model.engine(), slow)
    release = threading.Event()

    def held(*arguments):
        assert release.wait(60)
        time.sleep(0.002)
        return compute_mask(*arguments)

    monkeypatch.setattr("stoker.engine.grammar.state.compute_mask", held)
    engine = model.engine("lookup", step_seconds=1e-4)
    engine.add(slow)
    concurrent.futures.wait(engine._preparing.values())
    engine.add(request("free", [7], 30, ignore_eos=True))
    assert len(finish(engine, "free").tokens) == 30
    assert engine.live["slow"].awaits_grammar
    release.set()
    assert finish(engine, "slow") == expected
