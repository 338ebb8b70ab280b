"""Rendering conversations with templates that have limitations."""

import pytest

from stoker import RequestError
from stoker.generation.input.chat_format import ChatFormat
from stoker.generation.request.types import Chat
from stoker.text import history
from stoker.text.history import with_results
from tests.text.families import ADD, EVERY, PUT, QUESTION, Family, exchange, family, past_call, sampled, say, template

STRICT = (
    "{% for m in messages %}{% if m.role != 'user' and m.role != 'assistant' and not loop.first %}"
    "{{ raise_exception('too late') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
)
SWITCHED = Family(template("", prompt="<think>{{ '</think>' if enable_thinking is false }}{{ reasoning_effort }}"))


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
def test_earlier_reasoning_reaches_the_template(name, field):
    model = Family(f"{{% for m in messages %}}{{{{ m.{field} }}}}{{% endfor %}}")
    assert model.render([*QUESTION, say("assistant", "", **{name: "plan B"}), *QUESTION]) == "plan B"


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("{% for k, v in f.arguments.items() %}{{ k }}={{ v }};{% endfor %}", "b=2;a=x;"),
        ("{{ '' + f.arguments }}", '{"b": 2, "a": "x"}'),
        ("{{ f.arguments }}", '{"b": 2, "a": "x"}'),
        ("{{ f.arguments | tojson }}", '{"b": 2, "a": "x"}'),
    ],
)
def test_arguments_arrive_as_the_template_needs_them_with_their_keys_in_order(arguments, text):
    model = Family(template(f"({arguments})"))
    assert f"({text})" in model.render([*QUESTION, *exchange(past_call("add", '{"b":2,  "a":"x"}'))])


def test_foreign_ids_are_mapped_for_a_template_that_demands_nine_characters():
    model = Family(template("{{ raise_exception('id') if c.id | length != 9 }}{{ c.id }}{{ f.arguments | tojson }}"))
    assert "call_1" not in model.render([*QUESTION, *exchange(past_call("add", "{}", "call_1"))])


@pytest.mark.parametrize(
    ("labels", "text"),
    [
        ([{"tool_call_id": "b"}, {"tool_call_id": "a"}], "a1b0"),
        ([{"tool_call_id": "lost"}, {"tool_call_id": "a"}], "a1b0"),
        ([{}, {"name": "add"}], "a1b0"),
        ([{"tool_call_id": "a"}, {"tool_call_id": "a"}, {"tool_call_id": "b"}], "a0a1b2"),
        ([{}, {}, {}], "a0b1b2"),
    ],
)
def test_a_result_is_never_matched_to_a_call_that_another_result_names(labels, text):
    made = say("assistant", "", tool_calls=[past_call("add", {}, "a"), past_call("put", {}, "b")])
    ((_, results),) = with_results([made, *(say("tool", str(index), **label) for index, label in enumerate(labels))])
    assert "".join(result["tool_call_id"] + result["content"] for result in results) == text


def test_late_instructions_stay_in_place_so_each_turn_extends_the_last():
    model, messages = Family(STRICT), [say("system", "s"), say("developer", "d"), say("user", "u")]
    before = model.render(messages)
    assert before == "[system]s\n\nd[user]u[assistant]"
    for turn in range(3):
        messages += [say("assistant", "a"), say("user", "u"), say("system", f"note {turn}")]
        after = model.render(messages)
        assert after == f"{before}a[user]u\n\nnote {turn}[assistant]"
        before = after


def test_a_template_that_ignores_tools_gets_them_in_the_system_message():
    messages = [say("system", "Be brief."), *QUESTION, *exchange(past_call("add", '{"a":1}'))]
    system, _, call, result, _ = family("smollm2").render(messages, tools=[ADD]).split("</s>")
    assert "Be brief." in system
    assert '"name": "add"' in system
    assert call == '<|turn|>assistant\n<tool_call>[{"name": "add", "arguments": {"a": 1}}]</tool_call>'
    assert result.startswith("<|turn|>user")
    assert "result0" in result


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({}, "<think>"),
        ({"thinking": False}, "<think></think>"),
        ({"reasoning_effort": "none"}, "<think></think>"),
        ({"reasoning_effort": "xhigh"}, "<think>high"),
        ({"thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, "<think></think>"),
    ],
)
def test_thinking_switches_reach_the_template(options, ending):
    assert SWITCHED.render(QUESTION, **options).endswith("assistant\n" + ending)


@pytest.mark.parametrize(("name", "ending"), [("hermes", "<think>\n\n</think>\n\n"), ("ministral", "[THINK][/THINK]")])
def test_without_a_switch_thinking_is_turned_off_by_empty_reasoning(name, ending):
    assert family(name).render(QUESTION, thinking=False) == family(name).render(QUESTION) + ending


def test_a_final_message_is_continued_where_it_ends():
    model = family("qwen-xml", True)
    for begun, ending, parts in [
        (say("assistant", "It is ", reasoning="hm"), "hm\n</think>\n\nIt is ", ("", "\nx")),
        (say("assistant", "", reasoning="hm"), "hm", ("\nx", "")),
    ]:
        options = {"messages": [*QUESTION, begun], "continue_final_message": True}
        assert model.render(**options) == model.render(QUESTION) + ending
        reply = model.reply("\nx", **options)
        assert (reply.reasoning, reply.text) == parts


def test_a_constraint_on_a_continued_message_is_refused():
    with pytest.raises(RequestError) as caught:
        family("hermes").params([*QUESTION, say("assistant", "a", prefix=True)], regex="ab")
    assert caught.value.param == "regex"


def test_a_budget_is_sent_only_where_there_can_be_reasoning():
    model = family("qwen-xml", True)
    params = model.params(thinking_budget=5)
    closing = model.ids("\n</think>\n\n")
    markers = {"open": "<think>", "close": "</think>", "opened": True, "closing_ids": closing}
    assert (params.thinking_budget, params.custom_params) == (5, {"reasoning": markers})
    assert model.params(thinking_budget=5, thinking=False).thinking_budget is None
    assert family("llama").params(thinking_budget=5, reasoning_effort="high").custom_params is None
    assert (model.input_processor.features, family("llama").input_processor.features) == (
        {"tools", "thinking"},
        {"tools"},
    )


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({}, "<think></think>low"),
        ({"thinking": True}, "<think>low"),
        ({"reasoning_effort": "high"}, "<think>high"),
        ({"reasoning_effort": "high", "template_variables": {"reasoning_effort": "own"}}, "<think>own"),
    ],
)
def test_a_request_overrides_the_default_variables(options, ending):
    chat_format = ChatFormat(SWITCHED.input_processor.template, {"enable_thinking": False, "reasoning_effort": "low"})
    assert chat_format.prepare(Chat(messages=QUESTION, **options))[0].endswith("assistant\n" + ending)


def test_default_variables_cannot_replace_the_conversation():
    with pytest.raises(RequestError, match="may not set 'messages'"):
        ChatFormat(SWITCHED.input_processor.template, {"messages": []})


@pytest.mark.parametrize("name", sampled(EVERY))
def test_a_deferred_tool_can_be_called_and_leaves_the_prompt_as_it_was(name):
    chat_format = ChatFormat(family(name).input_processor.template)
    text, config = chat_format.prepare(Chat(messages=QUESTION, tools=[PUT, ADD], deferred_tools=["put"]))
    assert text == chat_format.prepare(Chat(messages=QUESTION, tools=[ADD]))[0]
    assert list(config.tools) == ["put", "add"]
    assert chat_format.prepare(Chat(messages=QUESTION, tools=[PUT], deferred_tools=["put"]))[1].calls == config.calls


@pytest.mark.parametrize("before", [QUESTION, [*QUESTION, say("assistant", "Yes.")]])
def test_joining_many_system_messages_is_linear(before, monkeypatch):
    join, joined = history.join, []
    monkeypatch.setattr(history, "join", lambda *texts: joined.extend(texts) or join(*texts))
    text = Family(STRICT).render([*before, *[say("system", "Note.")] * 100])
    assert text.count("Note.") == 100
    assert sum(map(len, joined)) < 4 * len(text)
