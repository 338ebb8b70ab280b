"""The sampler's fields that depend on earlier tokens, through an engine."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.engine.engine import Engine
from stoker.engine.grammar.compiler import GrammarCompiler
from stoker.engine.speculation.draft_model import ModelDrafter
from stoker.engine.speculation.speculator import Speculator
from stoker.models.tokenizers.gguf import gguf_tokenizer
from tests.engine.driving import SAMPLINGS, examples, request, resumed, run, run_one, with_free_drafts
from tests.engine.fake_runtime import VOCAB, FakeRuntime, fake_engine

PIECES = ["<s>", "a", "b", "c", "d", "\u0120", "\u010a", ":", "ab", "\u0120a", "\u0120b", "c:", "e", "f", "g", "h"]
END, A, B, C, D, SPACE, NEWLINE, COLON, AB, SPACE_A, SPACE_B, C_COLON, *_ = range(VOCAB)
METADATA = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": PIECES,
    "token_type": [3] + [1] * (VOCAB - 1),
    "merges": ["a b", "\u0120 a", "\u0120 b"],
}


class Cycling(FakeRuntime):
    """It prefers the token after the last one in `cycle` by a logit of 1, and otherwise the highest id."""

    def __init__(self, *cycle):
        super().__init__(can_truncate=True)
        self._next = dict(itertools.pairwise([*cycle, cycle[0]]))

    def logits(self, tokens):
        return [(token == self._next.get(tokens[-1])) + token / 1000 for token in range(VOCAB)]


@pytest.fixture(scope="module")
def engine():
    metadata = {f"tokenizer.ggml.{key}": value for key, value in METADATA.items()}
    tokenizer = gguf_tokenizer(metadata)
    grammars = GrammarCompiler(lambda: tokenizer, VOCAB, frozenset({END}))
    return lambda runtime, speculator=None: Engine(runtime, frozenset({END}), speculator, grammars=grammars)


@pytest.fixture
def greedy(engine):
    return lambda runtime, prompt, count, **fields: (
        run_one(engine(runtime), request("a", prompt, count, temperature=0, **fields)).tokens
    )


@pytest.mark.parametrize(("window", "expected"), [(-1, 15), (4, 15), (3, 15), (2, A), (0, A)])
def test_the_repetition_penalty_covers_its_window(greedy, window, expected):
    fields = {"repetition_penalty": 2, "repeat_last_n": window, "logit_bias": {15: 0.7}}
    assert greedy(Cycling(A, B, C), [A, B, C], 1, **fields) == [expected]


def test_the_presence_penalty_counts_only_the_output_in_its_window(greedy):
    fields = {"presence_penalty": 2}
    assert greedy(Cycling(A, B, C), [A, B, C], 4, **fields) == [A, B, C, 15]
    assert greedy(Cycling(A, B, C), [A, B, C], 4, **fields, repeat_last_n=2) == [A, B, C, A]


@pytest.mark.parametrize(
    ("cycle", "fields", "repeated"),
    [
        ((A, B, C, D), {}, 3),  # The penalties are 0.8 after two tokens, and 1.4 after three.
        ((A, B, C, D), {"dry_allowed_length": 4}, 5),
        ((A, B, C, D), {"dry_penalty_last_n": 6}, 12),
        ((A, B, C_COLON, D), {}, 12),
        ((A, B, C_COLON, D), {"dry_sequence_breakers": []}, 3),
        ((A, B, C, D), {"dry_sequence_breakers": ["", "d"]}, 12),  # A breaker itself is never penalized.
        ((A, B, C, D), {"dry_sequence_breakers": ["bc"]}, 6),
    ],
)
def test_dry_ends_a_repetition_unless_a_breaker_does(greedy, cycle, fields, repeated):
    tokens = greedy(Cycling(*cycle), cycle, 12, dry_multiplier=0.8, **fields)
    assert tokens[: repeated + 1] == [*(cycle * 3)[:repeated], 15][:12]


@pytest.mark.parametrize(
    ("prompt", "words", "expected"),
    [
        ([D], ["a"], [15]),
        ([D], ["cd"], [SPACE_A, C, 15]),
        ([D], ["  acd"], [SPACE_A, C, 15]),
        ([C], ["cd"], [D, SPACE_A, C]),  # The prompt does not count.
    ],
)
def test_a_bad_word_loses_its_last_token_with_or_without_a_space(greedy, prompt, words, expected):
    assert greedy(Cycling(SPACE_A, C, D), prompt, len(expected), bad_words=words) == expected


def test_a_grammar_that_allows_only_a_bad_word_wins(greedy):
    assert greedy(Cycling(C), [C], 1, bad_words=["c"], regex="c|d") == [D]
    assert greedy(Cycling(C), [C], 1, bad_words=["c"], regex="c") == [C]


def test_an_engine_without_a_tokenizer_refuses_words():
    for name, fields in [("bad_words", {"bad_words": ["a"]}), ("dry_sequence_breakers", {"dry_multiplier": 1})]:
        assert run_one(fake_engine(), request("a", [1], **fields)).finish["param"] == name


@examples(25)
@given(
    sampling=SAMPLINGS,
    breakers=st.lists(st.sampled_from([":", "bc", "abcab"])),
    words=st.lists(st.sampled_from(["d", "cac", "bca"])),
)
def test_resuming_and_drafts_change_no_bit(engine, sampling, breakers, words):
    fields = {"dry_multiplier": 0.5, "dry_allowed_length": 1} | sampling | {"dry_sequence_breakers": breakers}
    one = request("a", [A, B, C, A], 20, **fields, bad_words=words)
    whole = run_one(engine(Cycling(A, B, C)), one)
    for cut in range(1, len(whole.tokens), 3):
        assert run_one(engine(Cycling(A, B, C)), resumed(one, whole.tokens[:cut])).scores == whole.scores[cut:]
    for draft_runtime, all_accepted in [(Cycling(A, B, C), True), (Cycling(A, B, COLON), False)]:
        speculator = with_free_drafts(Speculator(ModelDrafter(draft_runtime, VOCAB), always_draft=True))
        drafted = run_one(engine(Cycling(A, B, C), speculator), one)
        assert drafted == whole
        if all_accepted and whole.finish["type"] == "length":  # A drafter sees its own draft in the penalties.
            assert drafted.speculation["accepted"] == drafted.speculation["drafted"]


def test_a_breaker_inside_a_longer_one_resumes_alike(engine):
    cycle = [A, B, C, D, 12, 13, 14, 15]
    fields = {"temperature": 0, "dry_multiplier": 2, "dry_allowed_length": 3, "dry_sequence_breakers": ["abcd", "b"]}
    one = request("a", cycle, 10, **fields)
    whole = run_one(engine(Cycling(*cycle)), one).tokens
    for cut in range(1, len(whole)):
        assert run_one(engine(Cycling(*cycle)), resumed(one, whole[:cut])).tokens == whole[cut:]


def test_a_step_samples_all_its_rows_in_one_call():
    speculator = with_free_drafts(Speculator(ModelDrafter(Cycling(A, B), VOCAB), always_draft=True))
    runtime, calls = Cycling(A, B), []
    sample = runtime.sample
    runtime.sample = lambda requests: calls.append(len(requests)) or sample(requests)
    requests = [request(rid, [A, B, A], 12, score_from=0, frequency_penalty=0.1) for rid in "abc"]
    run(Engine(runtime, frozenset(), speculator), requests)
    assert calls == [sum(step) for step in runtime.steps]
