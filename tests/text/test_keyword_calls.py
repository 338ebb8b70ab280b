"""LFM2's calls, which are Python, and the templates of LFM2 and Granite 3 that render no calls."""

import pytest

from tests.generation.matchers import allows
from tests.text.families import ADD, QUESTION, Family, calls, exchange, family, past_call, tool
from tests.text.test_slips import INVALID, PUT, in_any_chunks


def listed(text):
    return f"<|tool_call_start|>[{text}]<|tool_call_end|>"


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ("path='it\\'s (a), \"b\"', force=True", {"path": 'it\'s (a), "b"', "force": True}),
        ("path='a\nb\\n', tags=['c', \"d\"], text=None", {"path": "a\nb\n", "tags": ["c", "d"], "text": None}),
        ('\n  path = "a",\n  mode={"bits": -7, "x": false},\n', {"path": "a", "mode": {"bits": -7, "x": False}}),
    ],
)
def test_python_and_json_values_need_no_repair(written, values):
    assert in_any_chunks("lfm2", listed(f"put({written}), now()")) == ([("put", values), ("now", {})], "", [])


@pytest.mark.parametrize(
    "written",
    ["'a'", "path='it's'", "path='f('')', text='b'", "path='a'), text='b'", "path=a", "path=", "path='a', path='b'"],
)
def test_arguments_with_no_single_reading_stay_invalid(written):
    found, _, warnings = in_any_chunks("lfm2", listed(f"put({written})"))
    assert (found, warnings) == ([("put", None)], INVALID)


def test_a_grammar_allows_pythons_spellings_where_they_fit_the_schema():
    tools = [tool("set", True, on={"type": "boolean"}, label={"type": ["string", "null"]}, kind={"enum": ["a"]}), PUT]
    good = ['set(on=True, label=None, kind="a")', "set(on=false, label='b', kind=\"a\")", "put(x='y', z=[1]), put()"]
    bad = ['set(on=None, label=None, kind="a")', "set(on=True, label='b', kind='b')", "set(on=True)"]
    assert [text for text in good + bad if allows(family("lfm2"), listed(text), tools=tools)] == good


@pytest.mark.parametrize(
    ("introduction", "output"),
    [
        ("List of tools: ", listed("add(a=1, b=True)")),
        (
            "Use <|tool_call|>. ",
            '<|tool_call|>[{"name": "add", "arguments": {"a": 1, "b": true}}]',
        ),
    ],
)
def test_a_template_that_renders_no_calls_is_recognized_by_how_it_lists_tools(introduction, output):
    model = Family(
        f"{{% if tools %}}{introduction}{{{{ tools | tojson }}}}{{% endif %}}"
        "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}</s>{% endfor %}<|turn|>assistant:"
    )
    assert calls(model.reply(output, tools=[ADD])) == [("add", {"a": 1, "b": True})]
    after = model.render([*QUESTION, *exchange(past_call("add", {"a": 1, "b": True}))], tools=[ADD])
    assert after.startswith(model.render(QUESTION, tools=[ADD]) + output + "</s><|turn|>tool:result0")
