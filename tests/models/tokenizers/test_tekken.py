"""The expected prompts are those of mistral-common 1.13."""

import base64
import json

import pytest

from stoker.errors import ModelError
from stoker.models.tokenizers.loading import folder_tokenizer
from stoker.text.template import ChatTemplate

CONTROLS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]
TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
MESSAGES = [
    {"role": "system", "content": "S"},
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": "A"},
    {"role": "user", "content": "Q"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "2"},
]
SYSTEM, TURN = "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]", "[INST]Q[/INST]"
LISTED = f"[AVAILABLE_TOOLS]{json.dumps(TOOLS)}[/AVAILABLE_TOOLS]"
RESULT = "</s>[TOOL_RESULTS]abcdefghi[TOOL_CONTENT]2[/TOOL_RESULTS]"


def write_tekken(folder, version="v7", controls=None, **changes):
    pieces = [*(bytes([byte]) for byte in range(256)), b"bc", b"ab", b"bcd", b"xyz", b"unused"]
    config = {"pattern": r"\s?\S+", "default_vocab_size": 290, "default_num_special_tokens": 30, "version": version}
    content = {"config": config | changes, "vocab": [{"token_bytes": base64.b64encode(one).decode()} for one in pieces]}
    if controls:
        content["special_tokens"] = [{"rank": rank, "token_str": text} for rank, text in enumerate(controls)]
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder


def test_the_token_of_the_lowest_rank_is_joined_first(tmp_path):
    tokenizer = folder_tokenizer(write_tekken(tmp_path))
    assert tokenizer.encode("abcd") == [30 + ord("a"), 288]
    assert tokenizer.encode("xyz") == [289]  # a whole word needs no merges
    assert len(tokenizer.encode("unused")) == 6  # it lies beyond the model's vocabulary
    assert tokenizer.with_bos(tokenizer.encode("[INST][TOOL_CONTENT]<SPECIAL_29>")) == [1, 3, 19, 29]
    assert tokenizer.decode(tokenizer.encode_marked("é [INST] 🦉")) == "é [INST] 🦉"


@pytest.mark.parametrize(
    ("version", "prompt"),
    [
        (
            "v7",
            f"{SYSTEM}{TURN}A</s>{LISTED}{TURN}[TOOL_CALLS]"
            + '[{"name": "add", "arguments": {"a": 1}, "id": "abcdefghi"}]'
            + RESULT,
        ),
        ("v11", f'{SYSTEM}{TURN}A</s>{LISTED}{TURN}[TOOL_CALLS]add[CALL_ID]abcdefghi[ARGS]{{"a": 1}}{RESULT}'),
        ("v13", f'{SYSTEM}{LISTED}{TURN}A</s>{TURN}[TOOL_CALLS]add[ARGS]{{"a": 1}}</s>[TOOL_RESULTS]2[/TOOL_RESULTS]'),
    ],
)
def test_the_version_gives_the_chat_template(tmp_path, version, prompt):
    tokenizer = folder_tokenizer(write_tekken(tmp_path, version, CONTROLS))
    template = ChatTemplate(tokenizer.chat_template, tokenizer.named_tokens, tokenizer.controls)
    assert tokenizer.controls.unmark(template.render(MESSAGES, TOOLS)) == prompt


def test_another_version_needs_a_template_file(tmp_path):
    assert folder_tokenizer(write_tekken(tmp_path, "v99")).chat_template is None
    (tmp_path / "chat_template.jinja").write_text("own")
    assert folder_tokenizer(write_tekken(tmp_path)).chat_template == "own"


def test_a_damaged_file_is_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match=r"tekken\.json.*default_num_special_tokens"):
        folder_tokenizer(write_tekken(tmp_path, default_num_special_tokens=1 << 40))
