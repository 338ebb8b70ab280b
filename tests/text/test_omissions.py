"""Nothing that a client sent is missing from the prompt without a warning."""

import json
import random
from itertools import count

import pytest

from stoker.request_warnings import collect_warnings
from stoker.text.simple_schemas import MAX_SIZE, Simplifier, TooComplexError
from tests.text.families import ADD, QUESTION, REAL, Family, exchange, past_call, sampled, say, tool
from tests.text.quirks import ALL, QUIRKS, model_of

KEYWORDS = ["type", "description", "properties", "required", "nullable", "items", "enum", "name", "title", "default"]
OWN_NOTATION = ["channels", "one-turn", *(name for name in REAL if "gemma" in name or "gpt-oss" in name)]


def rendered(model, messages, **options):
    with collect_warnings() as warnings:
        text = model.render(messages, **options)
    assert all(warning.code == "omitted_content" for warning in warnings)
    return text, [f"{warning.param}: {warning.message}" for warning in warnings]


def function(parameters, name="save"):
    return {"type": "function", "function": {"name": name, "description": "Saves.", "parameters": parameters}}


class Sample:
    """Makes random input in which each text is a word of its own, and records those words by their kind."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.words = {"text": [], "reasoning": [], "names of assistant": []}
        self.definitions = {}
        self._numbers = count(1000)

    def word(self, kind="text"):
        self.words[kind].append(f"w{next(self._numbers)}")
        return self.words[kind][-1]

    def sometimes(self, key, kind="text", chance=0.5):
        return {key: self.word(kind)} if self.rng.random() < chance else {}

    def messages(self):
        messages, waiting = [], []
        for _ in range(self.rng.randint(1, 9)):
            role = self.rng.choice(["system", "developer", "user", "assistant", "assistant", "tool", "tool"])
            if role == "tool":
                label = {"tool_call_id": waiting.pop()} if waiting and self.rng.random() < 0.8 else {}
                messages.append(say(role, f'"{self.word()}"\n\\é', **label))
            elif role == "assistant":
                waiting = [f"call_{next(self._numbers)}" for _ in range(self.rng.choice([0, 0, 1, 2]))]
                made = [past_call(self.word(), {self.word(): self.word()}, call_id) for call_id in waiting]
                more = self.sometimes("reasoning", "reasoning") | self.sometimes("name", "names of assistant", 0.1)
                messages.append(say(role, "", tool_calls=made, **more) | self.sometimes("content", chance=0.7))
            else:
                messages.append(say(role, f" {self.word()}\n", **self.sometimes("name", chance=0.2)))
        return messages

    def schema(self, depth):
        kind = self.rng.choice(["scalar", "enum", *(["object", "array", "ref", "union", "all"] if depth else [])])
        return getattr(self, f"_{kind}")(depth - 1) | self.sometimes("description")

    def _scalar(self, _depth):
        kind = self.rng.choice(["string", "integer", "boolean", ["string", "null"]])
        return {"type": kind} | self.sometimes("default", chance=0.2) | self.sometimes("pattern", chance=0.2)

    def _enum(self, _depth):
        if self.rng.random() < 0.5:
            return {"type": "string", "enum": [self.word(), self.word()]}
        value = int(self.word()[1:])
        self.words["text"][-1] = str(value)
        return self.rng.choice([{"const": value}, {"type": "integer", "enum": [value], "default": value}])

    def _object(self, depth):
        names = [self.word(), *self.rng.sample(KEYWORDS, self.rng.randint(0, 2))]
        properties = {name: self.schema(depth) for name in names}
        return {"type": "object", "properties": properties, "required": names[-1:]}

    def _array(self, depth):
        return {"type": "array", "items": self.schema(depth)}

    def _ref(self, depth):
        name = f"D{next(self._numbers)}"
        self.definitions[name] = self.schema(depth)
        return {"$ref": f"#/$defs/{name}"}

    def _union(self, depth):
        other = {"type": "null"} if self.rng.random() < 0.5 else self.schema(depth)
        return {self.rng.choice(["anyOf", "oneOf"]): [self.schema(depth), other]}

    def _all(self, depth):
        return {"allOf": [self.schema(depth), self.schema(depth)]}

    def tool(self):
        self.definitions = {}
        root = self._object(3) if self.rng.random() < 0.8 else {"anyOf": [self._object(1), self._object(1)]}
        described = {"name": self.word(), "parameters": root | {"$defs": self.definitions}}
        return {"type": "function", "function": described | self.sometimes("description")}


@pytest.mark.parametrize("name", sampled(ALL, QUIRKS))
def test_every_text_is_in_the_prompt_and_only_reasoning_and_names_need_a_warning(name):
    for seed in range(25):
        sample = Sample(f"{name} {seed}")
        messages, tools = sample.messages(), [sample.tool() for _ in range(seed % 2)]
        thinking = sample.rng.choice([None, True, False])
        text, warnings = rendered(model_of(name), messages, tools=tools, thinking=thinking)
        missing = [kind for kind, words in sample.words.items() if not all(word in text for word in words)]
        assert "text" not in missing, (seed, text)
        assert len(warnings) == len(missing), (seed, warnings)
        assert all(kind in " ".join(warnings) for kind in missing)


@pytest.mark.parametrize("name", sampled(OWN_NOTATION))
def test_a_template_with_its_own_notation_keeps_it_and_shows_any_schema(name):
    for seed in range(25):
        sample = Sample(seed)
        text, warnings = rendered(model_of(name), QUESTION, tools=[sample.tool()])
        assert ([word for word in sample.words["text"] if word not in text], warnings) == ([], [])
        assert "<tools>" not in text


@pytest.mark.parametrize("name", sampled(OWN_NOTATION))
def test_references_and_unions_are_rendered_as_if_they_were_written_out(name):
    street = {"type": "object", "properties": {"street": {"type": "string"}}, "required": ["street"]}
    given = {
        "home": {"$ref": "#/$defs/Address"},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None, "title": "Limit"},
        "mode": {"anyOf": [{"const": "fast"}, {"const": "slow"}]},
    }
    plain = {
        "home": street,
        "limit": {"type": "integer", "nullable": True},
        "mode": {"type": "string", "enum": ["fast", "slow"]},
    }
    model = model_of(name)
    text = model.render(QUESTION, tools=[function({"properties": given, "$defs": {"Address": street}})])
    assert text == model.render(QUESTION, tools=[function({"type": "object", "properties": plain})])
    assert all(word in text.lower() for word in ("street", "string", "null", "fast", "slow"))
    assert "integer" in text.lower() or "limit?: number" in text


@pytest.mark.parametrize("name", sampled(OWN_NOTATION))
@pytest.mark.parametrize("keyword", KEYWORDS)
def test_an_argument_named_like_a_keyword_is_rendered_as_any_other(name, keyword):
    def prompt(argument):
        outer = {"type": "object", "properties": {argument: {"type": "boolean"}}, "required": [argument]}
        return model_of(name).render(QUESTION, tools=[function({"properties": {argument: outer}})])

    assert prompt(keyword) == prompt("other").replace("other", keyword)


def test_the_keywords_that_a_template_omits_are_added_to_the_description():
    size = {"type": "integer", "description": "The size.", "minimum": 1, "enum": [2, 4], "default": 2}
    text = model_of("channels").render(QUESTION, tools=[tool("cut", size=size)])
    assert '// The size. JSON Schema: {"minimum": 1, "enum": [2, 4], "default": 2}\nsize: integer,' in text


def test_a_recursive_schema_is_expanded_once():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}}
    tools = [function({"properties": {"head": {"$ref": "#/$defs/Node"}}, "$defs": {"Node": node}})]
    text = model_of("channels").render(QUESTION, tools=tools)
    assert "head: (next: object, )" in text
    assert '"$ref": "#/$defs/Node"' in text


@pytest.mark.parametrize("width", [1, 2], ids=["deep", "exponential"])
def test_a_schema_that_is_too_complex_to_expand_is_added_as_it_is(width):
    depth = 100 if width == 1 else 14
    definitions = {
        f"d{n}": {"properties": {key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"[:width]}} for n in range(depth)
    }
    parameters = {"properties": {"top": {"$ref": "#/$defs/d0"}}, "$defs": definitions}
    text = model_of("channels").render(QUESTION, tools=[function(parameters)])
    assert json.dumps(parameters) in text
    assert len(text) < MAX_SIZE // 64


@pytest.mark.parametrize("odd", [{"items": "x" * (MAX_SIZE // 4)}, {"properties": ["x" * (MAX_SIZE // 4)]}])
def test_a_value_of_the_wrong_type_counts_against_the_limit_on_expansion(odd):
    with pytest.raises(TooComplexError):
        Simplifier().simplify({"anyOf": [{"$ref": "#/$defs/odd"}] * 5, "$defs": {"odd": odd}})


@pytest.mark.parametrize("name", sampled(name for name in ALL if name not in (*OWN_NOTATION, "content-only")))
def test_a_template_that_prints_schemas_gets_them_unchanged(name):
    optional = {"anyOf": [{"$ref": "#/$defs/Size"}, {"type": "null"}], "title": "Type"}
    parameters = {"type": "object", "properties": {"type": optional}, "$defs": {"Size": {"type": "integer"}}}
    text = "".join(model_of(name).render(QUESTION, tools=[function(parameters)]).split())
    assert json.dumps(optional["anyOf"], separators=(",", ":")) in text
    assert "JSONSchema:" not in text


def test_a_template_that_shows_no_arguments_gets_the_schema_in_the_description():
    source = "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}{% endfor %}"
    model = Family(source + model_of("no-switch").input_processor.template.source.replace("if tools", "if false"))
    assert json.dumps(ADD["function"]["parameters"]) in model.render(QUESTION, tools=[ADD])


def test_text_that_cannot_be_shown_gives_one_warning_for_each_kind():
    source = model_of("no-switch").input_processor.template.source
    source = source.replace("tools | tojson", "tools[0].function.name").replace("| trim", "| truncate(20)")
    turn = [say("user", "long " * 9), say("assistant", "Yes.", reasoning="Hm.", name="Ada")]
    _, warnings = rendered(Family(source), [*turn, *turn, *QUESTION], tools=[function({}), function({}, "other")])
    assert [warning.replace("The model's chat template leaves out ", "") for warning in warnings] == [
        "messages: text of user messages",
        "messages: the reasoning of earlier replies",
        "tools: the names of tools",
        "tools: the descriptions of tools",
        "messages: the names of assistant messages",
    ]


def test_reasoning_stands_in_the_content_if_the_template_reads_no_field_for_it():
    text = model_of("content-only").render([*QUESTION, say("assistant", "Yes.", reasoning="Hm."), *QUESTION])
    assert "<|turn|>assistant\n<think>\nHm.\n</think>\nYes.</s>" in text


def test_a_command_that_the_template_obeys_is_no_omission():
    text, warnings = rendered(model_of("content-only"), [say("system", "Be /no_think brief."), *QUESTION])
    assert (text.endswith("</think>\n"), warnings) == (True, [])


def test_reasoning_that_a_model_cannot_continue_gives_a_warning():
    messages = [*QUESTION, say("assistant", "It is", reasoning="Hm.", prefix=True)]
    assert "reasoning" in rendered(model_of("llama"), messages)[1][0]


@pytest.mark.parametrize("name", sampled(ALL))
def test_a_conversation_needs_no_user_message(name):
    for rounds in ([], exchange(past_call("add", {"a": 71}))):
        text, warnings = rendered(model_of(name), [say("system", "Work alone."), *rounds], tools=[function({})])
        expected = ["Work alone.", "Saves.", *(["71", "result0"] if rounds else [])]
        assert (all(part in text for part in expected), warnings) == (True, [])


@pytest.mark.parametrize("name", sampled(ALL))
def test_a_leading_developer_message_lasts_through_a_tool_round(name):
    messages = [say("developer", "Use metres."), *QUESTION, *exchange(past_call("add", {}))]
    assert "Use metres." in model_of(name).render(messages, tools=[ADD])


@pytest.mark.parametrize("name", sampled(ALL))
def test_a_result_follows_its_call_even_if_a_message_came_between(name):
    call, result = exchange(past_call("add", {}))
    note, model = say("developer", "Approved."), model_of(name)
    assert model.render([*QUESTION, call, note, result]) == model.render([*QUESTION, call, result, note])


def test_a_greeting_and_a_name_are_rendered_in_place():
    messages = [say("assistant", "Hi."), say("user", "Go.", name="Ada")]
    assert model_of("no-switch").render(messages).startswith("<|turn|>assistant\nHi.</s><|turn|>user\nAda: Go.</s>")
    assert model_of("alternating").render(messages) == "[INST][/INST]Hi.</s>[INST]Ada: Go.[/INST]"


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (
            "channels",
            "Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Adding.<|end|><|start|>assistant to=",
        ),
        ("one-turn", "Hm.\n<channel|>Adding.<|tool_call>call:add{}<tool_call|><|tool_response>add:result0"),
        ("alternating", "[/INST]Adding.[TOOL_CALLS][{"),
        ("bare-calls", "<|turn|>assistant\nAdding.</s><|turn|>assistant\n{"),
    ],
)
def test_text_beside_calls_stands_before_them(name, written):
    messages = [*QUESTION, *exchange(past_call("add", {}), content="Adding.", reasoning="Hm.")]
    assert written in model_of(name).render(messages, tools=[ADD])


@pytest.mark.parametrize(("thinking", "reasoning"), [(True, "<think>Hm.</think>\n"), (False, "<think>\n\n</think>\n")])
def test_a_template_that_renders_no_calls_keeps_its_own_tools_prompt(thinking, reasoning):
    model, options = model_of("content-only"), {"tools": [ADD], "thinking": thinking}
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    text, warnings = rendered(model, [*QUESTION, *exchange(past_call("add", {"a": 1}), reasoning="Hm.")], **options)
    tools, _, reply, result, _ = text.split("</s>")
    assert tools.startswith("Own tools: [{'type': 'function'")
    assert (reply, result) == (f"<|turn|>assistant\n{reasoning}{call}", "<|turn|>user\nresult0")
    assert len(warnings) == (0 if thinking else 1)
    assert model.reply(call, **options).tool_calls[0].arguments == {"a": 1}
