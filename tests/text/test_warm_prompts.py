"""Through an agent's session, each prompt begins with the previous prompt and the reply that the model wrote."""

import json

import pytest

from stoker.generation.input.chat_format import ChatFormat
from stoker.generation.request.types import Chat
from stoker.request_warnings import collect_warnings
from tests.text.families import PUT, QUESTION, REAL, exchange, past_call, sampled, say
from tests.text.quirks import QUIRKS, model_of


# Each of these writes a reply as its models do, from the reasoning, the text and each call's argument.
def hermes(text, values):
    calls = (json.dumps({"name": "put", "arguments": {"text": value}}) for value in values)
    return "\n".join(filter(None, [text, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]))


def xml(text, values):
    call = "<tool_call>\n<function=put>\n<parameter=text>\n{}\n</parameter>\n</function>\n</tool_call>"
    return "\n\n".join(filter(None, [text, "\n".join(map(call.format, values))]))


def glm(text, values):
    return text + "".join(
        map("<tool_call>put<arg_key>text</arg_key><arg_value>{}</arg_value></tool_call>".format, values)
    )


def gemma(thought, text, values):
    calls = "".join(f'<|tool_call>call:put{{text:<|"|>{value}<|"|>}}<tool_call|>' for value in values)
    return (thought and f"<|channel>thought\n{thought}\n<channel|>") + text + calls


def harmony(thought, text, values):
    messages = [f"<|channel|>analysis<|message|>{thought}"] if thought else []
    messages += [f"<|channel|>{'commentary' if values else 'final'}<|message|>{text}"] if text else []
    messages += [f' to=functions.put<|channel|>commentary json<|message|>{{"text": "{value}"}}' for value in values[:1]]
    return "<|end|><|start|>assistant".join(messages)


def thinks(write, reasoning=""):
    return lambda thought, text, values: (thought and reasoning and reasoning.format(thought)) + write(text, values)


WRITERS = {
    "preserve-thinking": thinks(hermes, "{}\n</think>\n\n"),
    "clear-thinking": thinks(hermes, "{}\n</think>\n\n"),
    "no-switch": thinks(hermes, "{}\n</think>\n\n"),
    "content-only": thinks(hermes, "<think>{}</think>\n"),
    "channels": harmony,
    "one-turn": gemma,
    "Qwen3-Coder": thinks(xml),
    "Qwen3.6": thinks(xml, "{}\n</think>\n\n"),
    "Qwen3.5-4B": thinks(xml, "{}\n</think>\n\n"),
    "Qwen3": thinks(hermes, "<think>\n{}\n</think>\n\n"),
    "GLM-4.7-Flash": thinks(glm, "{}</think>"),
    "ibm-granite-granite-4.0": thinks(hermes),
    "openai-gpt-oss-120b": harmony,
    "google-gemma-4-31B-it": gemma,
}
SWITCHED = ["preserve-thinking", "clear-thinking", "Qwen3.6", "GLM-4.7-Flash"]
# A step has the messages that follow the last results, and then whether the reply has text and how many calls.
SESSION = [
    ([say("system", "Be brief."), say("developer", "Work here."), say("user", "Begin.")], False, 1),
    ([], True, 2),
    ([say("system", "A file has changed.")], True, 1),
    ([], True, 0),
    ([say("developer", "Plan first."), say("user", "Go on.")], True, 1),
    ([say("developer", "Approved.")], False, 2),
    ([], True, 0),
    ([say("user", "Thanks."), say("system", "Be polite.")], True, 0),
    ([say("user", "Bye.")], True, 0),
]
USER_TURNS = [4, 7, 8]


def available(names):
    absent = pytest.mark.skip(reason="the real templates are not available")
    return sampled(name if name in QUIRKS | REAL else pytest.param(name, marks=absent) for name in names)


def rewriting_steps(name, *, thinking, reasons=None):
    """Plays the session, and returns the steps whose prompt does not extend the previous prompt and its reply."""
    model, options = model_of(name), {"tools": [PUT], "thinking": thinking}
    messages, generated, steps = [], "", []
    for step, (new, has_text, count) in enumerate(SESSION):
        messages += new
        prompt = model.render(messages, **options)
        if not prompt.startswith(generated):
            steps.append(step)
        thought = f"Thought {step}.\nMore." if (thinking if reasons is None else reasons) else ""
        values = [f"value {step}.{index}" for index in range(count)]
        output = WRITERS[name](thought, f"Text {step}." if has_text else "", values)
        reply = model.reply(output, messages=messages, **options)
        assert bool(reply.tool_calls) == bool(count)
        made = [past_call(call.name, call.raw_arguments, call.id) for call in reply.tool_calls]
        messages += exchange(*made, content=reply.text, reasoning=reply.reasoning)
        generated = prompt + output
    return steps


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", available([*SWITCHED, "content-only", "Qwen3-Coder", "ibm-granite-granite-4.0"]))
def test_no_prompt_rewrites_an_earlier_one(name, thinking):
    assert rewriting_steps(name, thinking=thinking) == []


@pytest.mark.parametrize("name", available(name for name in WRITERS if name not in SWITCHED))
def test_without_a_switch_only_a_user_turn_rewrites_the_prompt(name):
    assert set(rewriting_steps(name, thinking=True)) <= set(USER_TURNS)


@pytest.mark.parametrize("name", available(["channels", "one-turn", "openai-gpt-oss-120b", "google-gemma-4-31B-it"]))
def test_text_beside_calls_never_rewrites_the_prompt(name):
    assert rewriting_steps(name, thinking=True, reasons=False) == []


@pytest.mark.parametrize("name", available(SWITCHED))
def test_the_first_reasoning_that_is_sent_back_leaves_the_earlier_replies_as_they_were(name):
    model = model_of(name)
    messages = [*QUESTION, *exchange(past_call("put", {})), say("assistant", "Done."), say("user", "Again.")]
    generated = model.render(messages, tools=[PUT]) + WRITERS[name]("Hm.", "Fine.", [])
    messages += [say("assistant", "Fine.", reasoning="Hm."), say("user", "Once more.")]
    assert model.render(messages, tools=[PUT]).startswith(generated)


@pytest.mark.parametrize("given", ["default", "request"])
def test_a_variable_turns_the_keeping_of_reasoning_off(given):
    off = {given: {"preserve_thinking": False}}
    chat_format = ChatFormat(model_of("preserve-thinking").input_processor.template, off.get("default"))
    messages = [*QUESTION, say("assistant", "Yes.", reasoning_content="Hm."), *QUESTION]
    with collect_warnings() as warnings:
        text, _ = chat_format.prepare(Chat(messages=messages, template_variables=off.get("request")))
    assert ("Hm." in text, [warning.code for warning in warnings]) == (False, ["omitted_content"])
