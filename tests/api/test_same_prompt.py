"""The token ids that reach the engine, from a tokenizer that adds BOS and a template that writes one too."""

import json
import shutil

import pytest

from stoker.engine_client.supervisor import Supervisor
from stoker.generation.pipeline import Pipeline
from stoker.models.hub.locate import locate
from stoker.options import EngineOptions
from tests.api.tools import ADD, for_anthropic
from tests.checkpoints import write_tiny
from tests.servers import serving_here, user

BOS = "<|endoftext|>"
TEMPLATE = """<|endoftext|>
{%- if tools %}Tools: {{ tools | tojson }}{% endif %}
{%- for message in messages %}
  {%- if message.role == "system" and not loop.first %}{{ raise_exception("System messages come first") }}{% endif %}
  {{- "<|im_start|>" + message.role + "\\n" }}
  {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson }}{{ "}\\n</tool_call>" }}
  {%- endfor %}
  {{- "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}{% endif %}"""


@pytest.fixture(scope="module")
def spied(small_model_path, tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("bos") / "tiny", vocab_size=49152, tie_word_embeddings=True)
    spec = json.loads((small_model_path / "tokenizer.json").read_bytes())
    parts = [{"SpecialToken": {"id": BOS, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {BOS: {"id": BOS, "ids": [0], "tokens": [BOS]}}
    pair = [*parts, {"Sequence": {"id": "B", "type_id": 1}}]
    spec["post_processor"] = {"type": "TemplateProcessing", "single": parts, "pair": pair, "special_tokens": special}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    shutil.copy(small_model_path / "tokenizer_config.json", folder)
    (template := folder / "strict.jinja").write_text(TEMPLATE)

    pipeline = Pipeline(engine := Supervisor(locate(folder), EngineOptions(threads=1, kv_memory=8 << 20)), template)
    prompts, submit = [], engine.submit

    def record(requests, listener):
        prompts.extend(request.prompt_ids for request in requests)
        submit(requests, listener)

    engine.submit = record
    with serving_here(pipeline) as clients:
        yield clients, prompts
    pipeline.close()


def test_one_conversation_is_the_same_tokens_in_every_dialect(spied, tokenizer):
    clients, prompts = spied
    prompts.clear()
    system, question, arguments = {"role": "system", "content": "Be brief."}, user("Add 3 and 4."), {"b": 4, "a": 3}

    function = {"name": "add", "arguments": json.dumps(arguments)}
    for name in ("reasoning_content", "reasoning"):
        turn = {"role": "assistant", name: "plan B", "tool_calls": [{"id": "c1", "function": function}]}
        messages = [system, *question, turn, {"role": "tool", "tool_call_id": "c1", "content": "seven"}]
        clients.chat(messages, tools=[ADD], max_tokens=1)

    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "plan B"}]},
        {"type": "function_call", "call_id": "c1", **function},
        {"type": "function_call_output", "call_id": "c1", "output": "seven"},
    ]
    clients.client.responses.create(
        model="any",
        instructions=system["content"],
        input=question + items,
        tools=[{"type": "function", **ADD["function"]}],
        max_output_tokens=1,
        store=False,
    )

    blocks = [
        {"type": "thinking", "thinking": "plan B", "signature": "another server's"},
        {"type": "tool_use", "id": "c1", "name": "add", "input": arguments},
    ]
    result = user([{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "seven"}]}])
    clients.anthropic.messages.create(
        model="any",
        system=system["content"],
        messages=[*question, {"role": "assistant", "content": blocks}, *result],
        tools=[for_anthropic(ADD)],
        max_tokens=1,
    )

    call = {"function": {"name": "add", "arguments": arguments}}
    turns = [
        {"role": "assistant", "thinking": "plan B", "tool_calls": [call]},
        {"role": "tool", "tool_name": "add", "content": "seven"},
    ]
    clients.ollama.chat("any", [system, *question, *turns], tools=[ADD], options={"num_predict": 1})

    text = clients.post("/apply-template", messages=messages, tools=[ADD]).json()["prompt"]
    for raw in (text, text.removeprefix(BOS)):
        clients.complete(raw, max_tokens=1)
        clients.ollama.generate("any", raw, raw=True, options={"num_predict": 1})
        prompts.append(clients.post("/tokenize", content=raw, add_special=True).json()["tokens"])

    assert prompts == [tokenizer.encode(text)] * 11
    assert (prompts[0][0], prompts[0].count(0)) == (0, 1)
    assert all(part in text for part in ("Does add", "Be brief.", "plan B", json.dumps(arguments), "seven"))


@pytest.mark.parametrize("dialect", ["openai", "anthropic", "ollama"])
def test_late_system_messages_keep_their_place_so_each_prompt_extends_the_last(spied, tokenizer, dialect):
    clients, prompts = spied
    send = {
        "openai": lambda messages: clients.chat(messages, max_tokens=1),
        "anthropic": lambda messages: clients.anthropic.messages.create(model="any", messages=messages, max_tokens=1),
        "ollama": lambda messages: clients.ollama.chat("any", messages, options={"num_predict": 1}),
    }[dialect]
    send(messages := [{"role": "system", "content": "Be brief."}, *user("Hi")])
    for turn in range(3):
        messages += [
            {"role": "assistant", "content": "Yes"},
            *user("More"),
            {"role": "system", "content": f"note {turn}"},
        ]
        send(messages)
        assert prompts[-1][: len(prompts[-2])] == prompts[-2]
        assert f"note {turn}" in tokenizer.decode(prompts[-1][len(prompts[-2]) :])
