"""Fuzzes an engine on the native runtime with messages that decode but hold absurd values."""

import math
import random
from collections import Counter

import numpy as np
import pytest

from stoker.engine.build import build_engine
from stoker.options import EngineLaunch, EngineOptions
from stoker.wire import Abort, OutputBatch, control, to_rows
from stoker.wire.messages import GenerateRequest, MediaItem, MultimodalInputs, SamplingParams, SessionParams
from stoker.wire.tensors import Tensor
from tests.engine.driving import request, run_one
from tests.runtimes.native.families.vision import VOCAB, write_gemma3, write_smolvlm
from tests.wire.frontend import Frontend

CONTEXT = 128
INTEGERS = [0, 0, 1, 1, 2, 3, 20, 32, CONTEXT, VOCAB - 1, VOCAB, -1, -2, 2**31, 2**64 - 1, -(2**63)]
FLOATS = [0.0, 0.5, 1.0, 1.0, 2.0, 1e-6, 5e-324, 1 - 1e-16, 3e38, 1e308, -1.0, math.inf, math.nan]
TEXTS = ["", "a", "b", " ", "\0", "é🦉", "<think>", "x" * 300]
GRAMMARS = {
    "json_schema": ["", "{}", "true", "false", "[]", "null", '{"enum": []}', '{"$ref": "#"}', '{"const": 1e999}'],
    "regex": ["", "a*", "(", "[^\\s\\S]", "\0", "a{99999999999}", "🦉{3}"],
    "ebnf": ["", "start: start", 'root ::= "a" root', "start: <[99999]>", "start: <[0-319]>+", 'start: "a"*'],
    "structural_tag": ["{}", "[]", '{"format": {"type": "any_text"}}', '{"format": {"type": "or", "elements": []}}'],
}


class Fuzzer(random.Random):
    """Each request has only a few absurd fields, so many are served. None names a host to fetch KV from."""

    def __init__(self, seed, capabilities):
        super().__init__(seed)
        self.capabilities = capabilities
        self.rids = []

    def integer(self):
        return self.choice(INTEGERS)

    def number(self):
        return self.choice(FLOATS)

    def text(self):
        return self.choice(TEXTS)

    def ids(self):
        return self.choice([[], [self.integer()], [5, 5, 9], list(range(VOCAB))])

    def extras(self):
        markers = {"open": self.text(), "close": self.text(), "opened": self.random() < 0.5, "closing_ids": self.ids()}
        known = {"resumed": self.integer(), "start_by": self.number(), "reasoning": markers, "priority": "background"}
        known |= {"cache_salt": self.text(), "pool": self.choice([False, 1]), "second_segment": self.integer()}
        return dict(self.sample(sorted(known.items()), self.randint(0, 3)))

    def media(self):
        vision = self.capabilities.vision
        first = self.choice([0, 1, 30, self.integer() % 2**63])
        pixels = np.full((1, *vision.tile_shape), self.choice([0.5, 6e4, math.nan]), self.choice(["f2", "f4", "f8"]))
        feature = self.choice([Tensor.of(pixels), Tensor.of(pixels), Tensor("int8", [0], b""), None])
        offsets = self.choice([1, 1, 1, 0, 2]) * [(first, first + vision.tile_tokens - 1)]
        item = MediaItem(modality=1, hash=self.choice([None, self.integer()]), offsets=offsets, feature=feature)
        return MultimodalInputs(mm_items=self.choice([1, 1, 0, 2]) * [item], im_token_id=self.choice([None, 3, -1]))

    def request(self):
        length = self.choice([1, 2, 31, 32, 33, 64, 65, CONTEXT - 1, CONTEXT])
        rid = f"r{len(self.rids)}"
        width = self.capabilities.hidden_size
        sampling = dict.fromkeys(["max_new_tokens", "min_new_tokens", "top_k", "seed", "stream_interval"], self.integer)
        sampling |= dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], self.number)
        sampling |= dict.fromkeys(["frequency_penalty", "presence_penalty"], self.number)
        sampling |= {name: lambda given=given: self.choice(given) for name, given in GRAMMARS.items()}
        sampling |= {"stop": self.text, "stop_token_ids": self.ids, "thinking_budget": self.integer}
        sampling |= {"logit_bias": lambda: {str(token): self.number() for token in self.ids()}}
        fields = dict.fromkeys(["logprob_start_len", "top_logprobs_num", "bootstrap_room"], self.integer)
        fields |= dict.fromkeys(["input_ids", "input_ids_unpadded", "token_ids_logprob"], self.ids)
        fields |= {"created_time": self.number, "return_hidden_states": lambda: True, "multimodal_inputs": self.media}
        fields["input_embeds"] = lambda: [[self.number()] * width] * length
        fields["session_params"] = lambda: SessionParams(
            id=self.choice([None, "", "s", "s"]),
            rid=self.choice([None, *self.rids[-9:]]),
            offset=self.choice([None, self.integer()]),
            replace=self.random() < 0.2,
        )

        def some(makers):
            return {name: makers[name]() for name in self.sample(sorted(makers), self.randint(0, 2))}

        params = SamplingParams(**{"max_new_tokens": 6, "custom_params": self.extras()} | some(sampling))
        valid = {"input_ids": ([5, 6, 7] * length)[:length], "return_logprob": self.random() < 0.8}
        one = GenerateRequest(rid=rid, sampling_params=params, **valid | some(fields))
        self.rids.append(rid)
        return one

    def abort_or_control(self):
        forget = {"token_ids": self.choice([self.ids(), [5, 6, 7] * 40, [-1] * 40]), "keep": self.integer()}
        forget["media"] = [(self.integer(), self.integer(), self.integer())] * self.randint(0, 1)
        return self.choice(
            [
                Abort(self.choices(self.rids[-9:] or [""], k=2)),
                control.Pause(mode=self.choice(["abort", "wait", "keep"])),
                control.SetState(server_args={"forget": self.choice([forget, forget, None])}),
                *(kind() for kind in (control.Resume, control.Resume, control.Flush, control.GetState)),
            ]
        )


def fuzz(engine, seed, steps):
    """Returns the final outputs, after checking that each request got one and each CONTROL message got a reply."""
    fuzzer = Fuzzer(seed, engine.scheduler.runtime.capabilities)
    frontend = Frontend(engine)
    received = frontend.received
    control_requests = 0

    def step(*messages):
        """Returns how many of the messages are CONTROL requests."""
        frontend.step(*messages)
        return sum(isinstance(message, control.Control) for message in messages)

    for _ in range(steps):
        control_requests += step(
            *(fuzzer.abort_or_control() if fuzzer.random() < 0.15 else fuzzer.request() for _ in range(3))
        )
    control_requests += step(control.Resume())
    for _ in range(100 * steps):
        if frontend.loop.wait_ms is None:
            break
        step()
    finals = [row for one in received if isinstance(one, OutputBatch) for row in to_rows(one) if row.finish_reason]
    assert Counter(row.rid for row in finals) == Counter(fuzzer.rids)
    assert sum(not isinstance(one, OutputBatch) for one in received) == control_requests
    return finals


def engine_of(path, **options):
    options = EngineOptions(**{"threads": 1, "context": CONTEXT, "kv_memory": 1 << 20, "max_running": 4} | options)
    return build_engine(EngineLaunch(path=str(path), name="tiny", connect="", options=options))[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("write", [write_smolvlm, write_gemma3])
def test_each_message_is_answered_once_and_affects_no_other_request(tmp_path, caplog, write):
    engine = engine_of(write(tmp_path), speculate="lookup", disk_cache=0)
    valid = request("a", [5, 6, 7] * 25)
    before = run_one(engine, valid)
    finals = fuzz(engine, 0, 150)
    assert sum(row.finish_reason != "abort" for row in finals) > 50
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []
    assert run_one(engine, valid) == before
