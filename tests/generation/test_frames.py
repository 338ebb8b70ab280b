"""Feeds scripted engine outputs to the output path, for cases that a real model rarely produces."""

import pytest

from stoker import EngineError, Reply, RequestError, Speculation
from stoker.generation.input.processor import InputProcessor, Prompt
from stoker.generation.output.completion import Completion
from stoker.generation.output.generation import Generation
from stoker.generation.output.processor import OutputProcessor
from stoker.generation.request.chat import check_chat
from stoker.generation.request.types import Chat, Raw, SchedulingOptions
from stoker.models.tokenizers.gguf import gguf_tokenizer
from stoker.protocol.output import EngineOutput, Failure, TokenScore, aborted
from stoker.text.formats import REASONING_FORMATS
from stoker.text.parser import ParserConfig
from stoker.text.template import ChatTemplate
from tests.models.vocabularies import sentencepiece_metadata

TOKENIZER = gguf_tokenizer(sentencepiece_metadata())
HI, OWL = TOKENIZER.encode("hi owl")
END = 2
DEFAULTS = SchedulingOptions(None, "")
RAW = Raw(["hi"])


def byte_ids(data):
    return [3 + byte for byte in data]


def scores(*logprobs):
    return [TokenScore(0, logprob, [], []) for logprob in logprobs]


class Script:
    def __init__(self, prompt=RAW, rids="a", **sampling):
        request = DEFAULTS.request(prompt, sampling)
        decoders = {rid: OutputProcessor(i, request, Prompt([1, HI], 1), TOKENIZER) for i, rid in enumerate(rids)}
        self.aborted = []
        self.generation = Generation(decoders, {"a": 2}, {}, self.aborted.extend)
        self.completion = Completion(self.generation, "scripted", None)

    def output(self, ids=(), finish=None, rid="a", **fields):
        self.generation.on_output(EngineOutput(rid=rid, token_ids=list(ids), finish_reason=finish, **fields))
        return self


def test_invalid_and_unfinished_bytes_are_replaced_in_text_and_kept_in_bytes():
    completion = (
        Script().output(byte_ids(b"ok")).output(byte_ids(b"\xff!")).output(byte_ids(b"\xe2\x82"), "length").completion
    )
    assert list(completion.strings()) == ["o", "k", "\ufffd", "!", "\ufffd"]
    assert b"".join(completion.bytes()) == b"ok\xff!\xe2\x82"


@pytest.mark.parametrize("per_output", [1, 2, 3, 9])
def test_everything_is_cut_at_the_token_that_completes_a_stop_string(per_output):
    script = Script(stop="END!", logprobs=True)
    ids = byte_ids(b"go END! x")
    for start in range(0, len(ids), per_output):
        part = ids[start : start + per_output]
        script.output(part, scores=scores(*[-1.0] * len(part)))
    assert script.aborted == ["a"]
    reply = script.output(finish="abort").completion.result()
    assert (reply.text, reply.finish_reason, reply.choices[0].stopped_by) == ("go ", "stop", "END!")
    assert (reply.token_ids, len(reply.logprobs), reply.usage.completion_tokens) == (ids[:7], 7, 7)


@pytest.mark.parametrize("per_output", [2, 3, 50])
def test_deltas_do_not_depend_on_how_outputs_group_tokens(per_output):
    ids = byte_ids("<think>hm</think>Café. No".encode())
    prompt = Prompt([1, HI], parser_config=ParserConfig(reasoning=REASONING_FORMATS["think"]))

    def deltas(size):
        decoder = OutputProcessor(0, DEFAULTS.request(RAW, {"stop": ". ", "logprobs": True}), prompt, TOKENIZER)
        parts = [ids[start : start + size] for start in range(0, len(ids), size)]
        outputs = [EngineOutput(rid="a", token_ids=part, scores=scores(*[-1.0] * len(part))) for part in parts]
        return [delta for output in [*outputs, aborted("a", "stopped")] for delta in decoder.feed(output)]

    assert deltas(per_output) == deltas(1)
    assert ["".join(getattr(delta, kind) for delta in deltas(1)) for kind in ("reasoning", "text")] == ["hm", "Café"]


def test_stop_strings_wait_for_min_tokens():
    assert Script(stop="o", min_tokens=2).output(byte_ids(b"ooxoy"), "length").completion.result().text == "oox"


def test_the_stop_token_is_counted_but_hidden():
    reply = Script().output([HI, END, OWL], "stop", matched=OWL).completion.result()
    assert (reply.text, reply.token_ids) == (" hi", [HI, END, OWL])


def test_a_chat_reply_loses_the_space_that_sentencepiece_adds():
    assert Script(Chat(messages=[])).output([HI, OWL], "length").completion.result().text == "hi owl"


def test_an_echo_leaves_out_the_bos_that_was_added():
    script = Script(Raw(["hi"], echo=True), logprobs=True)
    reply = script.output([OWL], "length", scores=scores(-2.0), prompt_scores=scores(None, -1.0)).completion.result()
    assert reply.text == "hi owl"
    assert [(entry.token, entry.offset) for entry in reply.logprobs] == [("<s>", 0), ("hi", 0), (" owl", 2)]


def test_speculation_is_summed_over_choices_and_survives_json():
    script = Script(rids="ab")
    for rid, depths in (("a", [1]), ("b", [0, 2])):
        counts = {"drafted": 6, "accepted": 3, "rounds": 2, "accepted_by_depth": depths}
        script.output(byte_ids(b"\xf0"), "length", rid, speculation=Speculation(**counts), scores=scores(float("-inf")))
    reply = script.completion.result()
    assert reply.speculation == Speculation(drafted=12, accepted=6, rounds=4, accepted_by_depth=[1, 2])
    assert Reply.from_json(reply.to_json()) == reply


def test_a_refused_choice_fails_the_request_before_its_first_frame():
    script = Script(rids="ab").output([HI])
    script.generation.on_output(aborted("b", Failure("too many", "refusal", "max_tokens")))
    with pytest.raises(RequestError, match="too many") as caught:
        next(script.completion.frames())
    assert caught.value.param == "max_tokens"
    assert "a" in script.aborted


def test_an_engine_failure_comes_after_the_text_before_it():
    script = Script().output([HI])
    script.generation.on_output(aborted("a", "not a number"))
    strings = script.completion.strings()
    assert next(strings) == " hi"
    with pytest.raises(EngineError, match="not a number"):
        next(strings)


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one():
    template = ChatTemplate("{{ bos_token }}{{ messages[0].content }}", TOKENIZER.named_tokens, TOKENIZER.controls)
    input_processor = InputProcessor(TOKENIZER, template, 300, 16, {})
    for source in (check_chat([{"role": "user", "content": "hi"}]), Raw(["hi"]), Raw(["<s>hi"]), Raw([[1, HI]])):
        assert input_processor.prompts(DEFAULTS.request(source, {}))[0].ids == [1, HI]


def test_the_models_defaults_fill_only_absent_fields_and_each_choice_has_its_seed():
    input_processor = InputProcessor(TOKENIZER, None, 300, 16, {"temperature": 0.6, "top_k": 20})
    request = DEFAULTS.request(RAW, {"top_k": 0, "seed": -1, "n": 2, "max_tokens": 10**30})
    first, second = input_processor.engine_requests(request, Prompt([1, HI]))
    assert (first.sampler, first.max_tokens) == ({"temperature": 0.6, "top_k": -1}, 14)
    assert (first.seed, second.seed) == (2**64 - 1, 0)
