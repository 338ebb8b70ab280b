from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest

from tests.servers import COMPLETIONS, user

PROMPT = "Owls hunt at night"
COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echoed_prompt_is_scored_as_text_or_ids_cold_or_warm(server, tokenizer, max_tokens):
    text = f"{PROMPT}, {max_tokens} times. " * 6
    ids = tokenizer.encode(text)
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    cold, warm, by_ids = (server.complete(prompt, **options).choices[0] for prompt in (text, text, ids))
    assert cold == warm == by_ids
    scores = cold.logprobs
    assert cold.text == "".join(scores.tokens)
    assert cold.text.startswith(text)
    assert all(len(getattr(scores, column)) == len(ids) + max_tokens for column in COLUMNS)
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.text_offset == [0, *accumulate(map(len, scores.tokens[:-1]))]
    best = [
        score == max(top.values())
        for score, top in list(zip(scores.token_logprobs, scores.top_logprobs, strict=True))[1:]
    ]
    assert set(best) == {True, False}


@pytest.mark.parametrize("echo", [True, False])
def test_streamed_offsets_index_the_text_sent(server, echo):
    fields = {"prompt": f"é {PROMPT}", "echo": echo, "logprobs": 1, "max_tokens": 6, "temperature": 0}
    whole = server.post(COMPLETIONS, **fields).json()["choices"][0]
    parts = [chunk["choices"][0] for chunk in server.events(COMPLETIONS, **fields)]
    assert "".join(part["text"] for part in parts) == whole["text"]
    assert {column: [x for part in parts for x in part["logprobs"][column]] for column in COLUMNS} == whole["logprobs"]
    for token, offset in zip(whole["logprobs"]["tokens"], whole["logprobs"]["text_offset"], strict=True):
        assert whole["text"].startswith(token, offset)


def test_a_batch_gives_each_prompt_its_choices_in_order(server, tokenizer):
    prompts, options = ["One, two,", "Red, green,"], {"max_tokens": 3, "seed": 5, "n": 2}
    expected = [choice.text for prompt in prompts for choice in server.complete(prompt, **options).choices]
    for batch in (prompts, [tokenizer.encode(prompt) for prompt in prompts]):
        reply = server.complete(batch, **options)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
        assert reply.usage.prompt_tokens == sum(len(tokenizer.encode(prompt)) for prompt in prompts)


def test_a_raw_prompt_parses_control_tokens(server):
    choice = server.complete("a<|im_end|>", echo=True, logprobs=0, max_tokens=0).choices[0]
    assert (choice.text, choice.logprobs.tokens) == ("a<|im_end|>", ["a", "<|im_end|>"])


def test_a_forced_end_token_is_scored_but_not_shown(server):
    forced = {"logit_bias": {"2": 100}, "logprobs": 0, "max_tokens": 3}
    choice = server.complete(PROMPT, **forced).choices[0]
    assert (choice.text, choice.finish_reason, choice.logprobs.tokens) == ("", "stop", ["<|im_end|>"])
    assert server.complete(PROMPT, **forced, extra_body={"ignore_eos": True}).usage.completion_tokens == 3
    assert server.complete(PROMPT, **forced, extra_body={"min_tokens": 1}).usage.completion_tokens == 2


def test_a_seed_gives_the_same_bits_cold_warm_in_a_batch_and_on_both_routes(server):
    messages = [{"role": "system", "content": "You know birds. " * 9}, *user("Describe a kestrel.")]
    prompt = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    options = {"temperature": 0.9, "max_tokens": 32}

    def sample(seed):
        content = server.chat(messages, seed=seed, logprobs=True, **options).choices[0].logprobs.content
        return [(entry.token, entry.logprob) for entry in content]

    cold, warm = sample(11), sample(11)
    with ThreadPoolExecutor(8) as pool:
        crowded, *others = pool.map(sample, range(11, 19))
    raw = server.complete(f"{prompt}<|im_start|>assistant\n", seed=11, logprobs=0, **options).choices[0].logprobs
    assert cold == warm == crowded == list(zip(raw.tokens, raw.token_logprobs, strict=True))
    assert cold not in others


def test_draft_counts_are_reported_only_where_something_was_drafted(server):
    fields = {"prompt": "red blue red blue red", "temperature": 0, "logprobs": 3}
    reply = server.post(COMPLETIONS, **fields).json()
    assert reply["stoker"]["speculation"].keys() == {"drafted", "accepted", "rounds", "accepted_by_depth"}
    assert reply["stoker"]["speculation"]["accepted"] > 0
    assert max(reply["choices"][0]["logprobs"]["token_logprobs"]) < 0
    assert "speculation" in server.events(COMPLETIONS, **fields)[-1]["stoker"]
    assert "speculation" not in server.post(COMPLETIONS, max_tokens=1, **fields).json()["stoker"]


def test_logprob_start_len_scores_continuations_and_prefills_their_context_once(server, tokenizer):
    context = tokenizer.encode("Où is the ferry? " * 6 + "It leaves at")
    prompts = [context + tokenizer.encode(text) for text in (" noon", " nine o'clock")]
    options = {"echo": True, "logprobs": 0, "max_tokens": 0}
    start = len(context) - 1
    reply = server.complete(prompts, **options, extra_body={"logprob_start_len": start, "cache_salt": "ferry"})
    assert reply.usage.prompt_tokens_details.cached_tokens == start
    for scored, whole in zip(reply.choices, server.complete(prompts, **options).choices, strict=True):
        assert scored.text == whole.text
        assert scored.logprobs.token_logprobs == [None, *whole.logprobs.token_logprobs[start + 1 :]]
        assert scored.logprobs.tokens == whole.logprobs.tokens[start:]
        assert scored.logprobs.text_offset == whole.logprobs.text_offset[start:]


def test_logprob_start_len_can_leave_the_prompt_unscored_and_needs_echo(server):
    options = {"logprobs": 0, "max_tokens": 2, "temperature": 0, "extra_body": {"logprob_start_len": -1}}
    echoed, plain = (server.complete(PROMPT, echo=echo, **options) for echo in (True, False))
    assert echoed.choices[0].logprobs.token_logprobs == plain.choices[0].logprobs.token_logprobs
    assert echoed.choices[0].logprobs.text_offset[0] == len(PROMPT)
    assert [one["param"] for one in plain.stoker["warnings"]] == ["logprob_start_len"]
