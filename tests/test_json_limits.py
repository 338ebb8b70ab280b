import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker import json_limits
from stoker.errors import RequestError
from stoker.json_limits import JsonBudget

TEXTS = st.text('\\"[{,:}]aé')
VALUES = st.recursive(TEXTS | st.integers(0, 9), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


def counts(value):
    """Returns the containers, the quotes and the commas."""
    if not isinstance(value, list | dict):
        return [0, 2 * isinstance(value, str), 0]
    children = value if isinstance(value, list) else [*value, *value.values()]
    return [sum(column) for column in zip([1, 0, max(len(value) - 1, 0)], *map(counts, children), strict=True)]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(VALUES, st.integers(1, 9))
def test_what_is_inside_strings_does_not_count_wherever_a_chunk_ends(value, chunk):
    budget = JsonBudget()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_CHUNK", chunk)
        budget.spend(json.dumps(value))
    assert [whole - left for whole, left in zip(JsonBudget()._left, budget._left, strict=True)] == counts(value)


def test_several_texts_share_a_budget():
    budget, text = JsonBudget(), json.dumps([[]] * (json_limits.MAX_CONTAINERS // 2 - 1))
    budget.spend(text, "first")
    budget.spend(text, "second")
    with pytest.raises(RequestError, match=r"third .* 131,072 JSON arrays and objects"):
        budget.spend("[]", "third")
