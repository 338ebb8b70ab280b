"""A small template for each format, the real templates if available, and a model with scripted output."""

# ruff: noqa: RUF001

import re
from functools import cache
from itertools import groupby
from pathlib import Path

import pytest

from stoker.generation.frames import Frame, Usage, aggregate
from stoker.generation.input.processor import InputProcessor
from stoker.generation.output.processor import OutputProcessor
from stoker.generation.request.keywords import chat_request
from stoker.models.tokenizers.gguf import gguf_tokenizer
from stoker.protocol.output import EngineOutput, TokenScore
from stoker.text.parser import ReplyParser
from stoker.text.template import ChatTemplate
from stoker.wire.requests import to_message
from tests.models.vocabularies import sentencepiece_metadata

END = 2
QUESTION = [{"role": "user", "content": "Go."}]
_SHARED = Path(__file__).parents[3] / "shared" / "templates"
_MARKER = re.compile(
    r'<[|｜][\w▁"]+[|｜]?>|<\w+\|>|</?(?:think|tool_call|arg_key|arg_value)>|\[/?[A-Z_]{4,}\]|｜DSML｜'
)


def tool(name, strict=None, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


ADD = tool("add", a={"type": "integer"}, b={"type": "integer"})
PUT = tool("put", text={"type": "string"})


def template(call, start="", separator="", end="", think=("<think>\n", "\n</think>\n\n"), answer="", prompt=""):
    """`call` is Jinja over `f`, the function, and `c`, the call."""
    opening, closing = think or ("", "")
    thought = f"{{% if m.reasoning_content %}}{opening}{{{{ m.reasoning_content }}}}{closing}{{% endif %}}"
    source = (
        "{% if tools %}<|turn|>tools\n{{ tools | tojson }}</s>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}\n"
        + (thought if think else "")
        + f"{{% if m.content and m.role == 'assistant' %}}{answer}{{% endif %}}{{{{ m.content }}}}"
        + f"{{% if m.tool_calls %}}{start}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        + f"{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}{end}{{% endif %}}</s>{{% endfor %}}"
        + f"<|turn|>assistant\n{prompt}"
    )
    return source.replace("\n", "{{ '\\n' }}")


def _each(argument):
    return "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"


_JSON, _BARE = "{{ f.arguments | tojson }}", "{{ v if v is string else v | tojson }}"
_ENVELOPE = '{"name": "{{ f.name }}", "arguments": ' + _JSON + "}"
_DEEPSEEK = {"start": "<｜tool▁calls▁begin｜>", "end": "<｜tool▁calls▁end｜>"}
_GEMMA_VALUE = (
    '{% macro w(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}{% for k in v %}'
    '{{ k }}:{{ w(v[k]) }}{{ "" if loop.last else "," }}{% endfor %}}{% elif v is sequence %}[{% for x in v %}'
    '{{ w(x) }}{{ "" if loop.last else "," }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}'
)

OWN = {
    "hermes": template(f"<tool_call>\n{_ENVELOPE}\n</tool_call>", separator="\n"),
    "smollm2": "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<|turn|>assistant\n\n",
    "qwen-xml": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each("<parameter={{ k }}>\n" + _BARE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        separator="\n",
        prompt="<think>\n",
    ),
    "glm-4.5": template(
        "<tool_call>{{ f.name }}\n"
        + _each("<arg_key>{{ k }}</arg_key>\n<arg_value>" + _BARE + "</arg_value>\n")
        + "</tool_call>",
        separator="\n",
    ),
    "glm-4.7": template(
        "<tool_call>{{ f.name }}"
        + _each("<arg_key>{{ k }}</arg_key><arg_value>" + _BARE + "</arg_value>")
        + "</tool_call>"
    ),
    "mistral-nemo": template(_ENVELOPE[:-1] + ', "id": "{{ c.id }}"}', "[TOOL_CALLS][", ", ", "]", think=None),
    "mistral-small": template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON, think=None),
    "ministral": template("[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON, think=("[THINK]", "[/THINK]")),
    "deepseek-r1": template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n" + _JSON + "\n```<｜tool▁call▁end｜>",
        separator="\n",
        **_DEEPSEEK,
    ),
    "deepseek-v3.1": template(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + _JSON + "<｜tool▁call▁end｜>", **_DEEPSEEK
    ),
    "deepseek-v4": template(
        '<｜DSML｜invoke name="{{ f.name }}">\n'
        + _each(
            '<｜DSML｜parameter name="{{ k }}" string="{{ v is string | tojson }}">' + _BARE + "</｜DSML｜parameter>\n"
        )
        + "</｜DSML｜invoke>\n",
        start="<｜DSML｜tool_calls>\n",
        end="</｜DSML｜tool_calls>",
    ),
    "kimi": template(
        "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        + _JSON
        + "<|tool_call_end|>",
        start="<|tool_calls_section_begin|>",
        end="<|tool_calls_section_end|>",
    ),
    "gemma": _GEMMA_VALUE
    + template(
        "<|tool_call>call:{{ f.name }}{{ w(f.arguments) }}<tool_call|>", think=("<|channel>thought\n", "\n<channel|>")
    ),
    "harmony": template(
        "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>" + _JSON,
        think=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer="<|channel|>final<|message|>",
    ),
    "granite-3": template(_ENVELOPE, "<|tool_call|>[", ", ", "]"),
    "lfm2": template(
        "{{ f.name }}(" + _each("{{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}") + ")",
        *("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    ),
    "llama": template(_ENVELOPE.replace('arguments":', 'parameters":'), think=None),
}
REAL = {file.stem: file.read_text(encoding="utf-8") for file in sorted(_SHARED.glob("*.jinja"))}
_ABSENT = pytest.param("", marks=pytest.mark.skip(reason="the real templates are not available"))
EVERY = [*OWN, *(REAL or [_ABSENT])]
# The default run has one format for each syntax of arguments. For grammars, it adds those with unusual triggers.
SYNTAXES = ("hermes", "qwen-xml", "gemma")
FORMATS = (*SYNTAXES, "harmony", "llama")
_SAMPLE_OF_REAL = ("Qwen3.6", "openai-gpt-oss-120b")

with_and_without_controls = pytest.mark.parametrize("controls", [False, True])


def sampled(names, sample=None):
    """Marks the names outside `sample` as slow. Without one, that applies only to most of the real templates."""

    def is_slow(name):
        return name not in sample if sample else name in REAL and name not in _SAMPLE_OF_REAL

    return [
        pytest.param(name, marks=pytest.mark.slow) if isinstance(name, str) and is_slow(name) else name
        for name in names
    ]


class Family:
    """With `controls`, the tokenizer has the template's markers as control tokens. Otherwise they are text."""

    def __init__(self, source, controls=False):
        markers = sorted(set(_MARKER.findall(source) if controls else ()) | {"<|turn|>"})
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *markers]
        types = [2, 3, 3] + [6] * 256 + [3] * len(markers)
        metadata = sentencepiece_metadata(
            tokens=tokens, token_type=types, scores=[0.0] * len(tokens), add_space_prefix=False
        )
        self.size = len(tokens)
        self.tokenizer = gguf_tokenizer(metadata)
        compiled = ChatTemplate(source, self.tokenizer.named_tokens, self.tokenizer.controls)
        self.input_processor = InputProcessor(self.tokenizer, compiled, self.size, 1 << 20, {})
        self._controls = {text: token for token, text in enumerate(tokens) if types[token] == 3}

    def ids(self, text):
        """Returns one token for each byte and each control token."""
        pieces = re.split(f"({'|'.join(map(re.escape, self._controls))})", text)
        spelled = ([self._controls[one]] if one in self._controls else [3 + b for b in one.encode()] for one in pieces)
        return [token for piece in spelled for token in piece]

    def render(self, messages, **keywords):
        return self.input_processor.render(chat_request(messages, **keywords).prompt)

    def prompt(self, messages=QUESTION, **keywords):
        request = chat_request(messages, **keywords)
        return request, self.input_processor.prompts(request, lambda _text: [1])[0]

    def params(self, messages=QUESTION, **keywords):
        return to_message(self.input_processor.engine_requests(*self.prompt(messages, **keywords))[0]).sampling_params

    def deltas(self, output, finish="stop", *, messages=QUESTION, per_row=1, resumed=0, **keywords):
        request, prompt = self.prompt(messages, **keywords)
        ids = self.ids(output) if isinstance(output, str) else output
        decoder = OutputProcessor(0, request, prompt._replace(resumed=tuple(ids[:resumed])), self.tokenizer)
        parts = [ids[start : start + per_row] for start in range(resumed, len(ids), per_row)]
        score = TokenScore(0, -1.0, [], [])
        outputs = [EngineOutput(rid="", token_ids=part, scores=[score] * len(part)) for part in parts]
        return [delta for one in (*outputs, EngineOutput(rid="", finish_reason=finish)) for delta in decoder.feed(one)]

    def reply(self, output, finish="stop", **keywords):
        usage = Usage(prompt_tokens=0, cached_tokens=0, completion_tokens=0)
        return aggregate("", [Frame(choices=self.deltas(output, finish, **keywords), usage=usage)])


@cache
def family(name, controls=False):
    return Family((OWN | REAL)[name], controls)


def events(config, pieces, cut=False):
    """Returns the parser's events, with consecutive ones of a kind joined."""
    parser = ReplyParser(config)
    found = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(cut=cut)
    return [(kind, b"".join(event.data for event in run)) for kind, run in groupby(found, lambda event: event.kind)]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


def past_call(name, arguments, call_id="abcdefghi"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def exchange(*made, **assistant):
    """Returns an assistant's message with these calls, followed by their results."""
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"result{i}"} for i, call in enumerate(made)]
    return [{"role": "assistant", "content": None, "tool_calls": list(made), **assistant}, *results]
