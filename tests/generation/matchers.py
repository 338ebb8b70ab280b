"""Runs a request's grammar in llguidance, over a family's vocabulary of bytes."""

import random
from functools import cache
from types import SimpleNamespace

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper, grammar_from

from tests.text.families import END


@cache
def vocabulary(model):
    controls = model.tokenizer.control_ids
    tokens = [b"\xff" * (token in controls) + model.tokenizer.token_bytes(token) for token in range(model.size)]
    fields = {"eos_token_id": END, "bos_token_id": None, "tokens": tokens, "special_token_ids": sorted(controls)}
    encoder = type("Encoder", (SimpleNamespace,), {"__call__": lambda _, data: [3 + byte for byte in data]})
    return LLTokenizer(TokenizerWrapper(encoder(**fields)))


def matcher(model, **options):
    params = model.params(**options)
    grammar = grammar_from("ebnf", params.ebnf) if params.ebnf else grammar_from("json_schema", params.json_schema)
    found = LLMatcher(vocabulary(model), grammar, log_level=0)
    assert not found.get_error()
    return found


def checker(model, **options):
    """Returns a function that says whether the grammar allows a whole reply."""
    start = matcher(model, **options)

    def allowed(output):
        ids, state = model.ids(output), start.deep_copy()
        return state.try_consume_tokens(ids) == len(ids) and state.is_accepting()

    return allowed


def allows(model, output, **options):
    return checker(model, **options)(output)


def random_replies(model, seed, **options):
    """Yields replies of random tokens that the grammar allows, with a bias towards markers and closing characters."""
    rng = random.Random(seed)
    start = matcher(model, **options)
    expected = model.prompt(**options)[1].parser_config
    markers = [marker for form in (expected.reasoning, expected.calls) if form for marker in form.markers()]
    words = [*markers, *(marker.strip() for marker in markers), *'"}]', *'"}]', "\n</parameter>", "</s>", "</s>"]
    words = [model.ids(word) for word in words if word]
    for _ in range(3):
        state = start.deep_copy()
        ids = []
        while END not in ids[-1:]:
            mask = state.compute_logit_bias()
            assert not state.get_error(), model.tokenizer.decode(ids)
            allowed = [token for token in range(model.size) if mask[token]]
            plain = [token for token in allowed if token < 3 + 127 or token > 258]
            preferred = [word for word in words if mask[word[0]] and state.validate_tokens(word) == len(word)]
            step = rng.choice(preferred) if preferred and rng.random() < 0.5 else [rng.choice(plain or allowed)]
            state.consume_tokens(step)
            ids += step
        yield model.reply(ids, per_row=len(ids), **options)
