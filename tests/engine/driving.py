"""Runs requests through an engine in this process."""

import concurrent.futures
import os
from collections import defaultdict
from dataclasses import dataclass, field
from typing import get_args

from hypothesis import settings
from hypothesis import strategies as st
from msgspec import structs

from stoker.protocol.request import GenerationRequest, Grammar, GrammarKind, LogprobParams
from stoker.protocol.sampling import SAMPLER_FIELDS
from stoker.wire.outputs import to_row


def examples(count):
    """Runs a property on `count` seeded examples, or on `STOKER_TEST_EXAMPLES` random ones if that is set."""
    requested = int(os.environ.get("STOKER_TEST_EXAMPLES", 0))
    return settings(
        max_examples=requested or count, derandomize=not requested, print_blob=True, deadline=None, database=None
    )


def request(rid, tokens, max_tokens=8, *, score_from=-1, top=2, **fields):
    """Each of `fields` is a field of the request, a sampler field or a kind of grammar."""
    sampler = {name: fields.pop(name) for name in SAMPLER_FIELDS if name in fields}
    for kind in get_args(GrammarKind):
        if (text := fields.pop(kind, None)) is not None:
            fields["grammar"] = Grammar(kind, text)
    fields = {"seed": 1, "logprobs": LogprobParams(top, score_from), **fields}
    return GenerationRequest(rid=rid, prompt_ids=list(tokens), max_tokens=max_tokens, sampler=sampler, **fields)


def with_free_drafts(speculator):
    """Gives a speculator a clock on which every step takes equally long, and drafting takes no time."""
    steps, observe = [], speculator.observe
    speculator._clock = steps.__len__
    speculator.observe = lambda drafted: steps.append(drafted) or observe(drafted)
    return speculator


def wait_for_writes(disk):
    disk._writer.submit(lambda: None).result()


def resumed(original, output):
    return structs.replace(original, output_ids=output)


@dataclass
class Outcome:
    """A request's outputs in their wire form. Equality ignores cache hits and draft counts."""

    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    finish: dict | None = None
    completion_tokens: int = 0
    cached: int = field(default=0, compare=False)
    speculation: dict | None = field(default=None, compare=False)

    def add(self, output):
        assert self.finish is None, "an output came after the final one"
        row = to_row(output)
        self.tokens += row.token_ids
        self.scores += zip(row.logprobs, row.top_logprobs, row.top_ids, strict=True)
        self.prompt_scores += zip(row.prompt_logprobs, row.prompt_top_logprobs, row.prompt_top_ids, strict=True)
        self.finish = row.finish_details if row.finish_reason else None
        self.completion_tokens = row.completion_tokens
        self.cached = row.cached_tokens
        self.speculation = (self.finish or {}).pop("speculation", None)


def run(engine, requests, arrivals=None, aborts=()):
    """`arrivals` gives each request's step, and `aborts` holds (step, id) pairs. Returns outcomes by id."""
    arrivals = arrivals or [0] * len(requests)
    outcomes = defaultdict(Outcome)
    for step in range(20_000):
        arriving = [one for at, one in zip(arrivals, requests, strict=True) if at == step]
        outputs = [output for one in arriving for output in engine.add(one)]
        outputs += engine.abort([rid for at, rid in aborts if at == step])
        concurrent.futures.wait(engine._preparing.values())  # This keeps the steps independent of thread timing.
        for output in outputs + engine.step():
            outcomes[output.rid].add(output)
        if engine.idle and step >= max(arrivals):
            return outcomes
    raise AssertionError("the engine makes no progress")


def run_one(engine, one):
    return run(engine, [one])[one.rid]


SAMPLINGS = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**64 - 1),
        "temperature": st.sampled_from([0, 0.3, 1.0]),
        "dry_sequence_breakers": st.just([]),  # They would need a tokenizer.
    },
    optional={
        "top_k": st.integers(1, 12),
        "top_p": st.floats(0.1, 1),
        "min_p": st.floats(0, 0.3),
        "frequency_penalty": st.floats(-1, 1),
        "presence_penalty": st.floats(-1, 1),
        "repetition_penalty": st.floats(0.5, 2),
        "repeat_last_n": st.integers(0, 12),
        "dry_multiplier": st.floats(0.5, 2),
        "dry_penalty_last_n": st.integers(0, 30),
        "typical_p": st.floats(0.1, 1),
        "tfs_z": st.floats(0.5, 1),
        "top_n_sigma": st.floats(0.5, 3),
        "xtc_probability": st.floats(0, 1),
        "dynatemp_range": st.floats(0, 1),
        "logit_bias": st.just({5: 2.0, 7: -3.0}),
        "stop_token_ids": st.just([9]),
        "ignore_eos": st.booleans(),
    },
)


@st.composite
def workloads(draw, *, vocab, max_prompt, max_reply, max_requests=6):
    """Draws requests that share prefixes of any length, and the step at which each arrives."""
    random = draw(st.randoms(use_true_random=True))
    common = random.choices(range(vocab), k=max_prompt)
    requests = []
    for index in range(draw(st.integers(1, max_requests))):
        length = random.randint(1, max_prompt)
        shared = random.choice([0, length, random.randint(0, length)])
        tokens = common[:shared] + random.choices(range(vocab), k=length - shared)
        max_tokens = random.randint(0, max_reply)
        score_from = random.choice([-1, -1, 0, random.randrange(length)])
        if requests and random.random() < 0.3:  # Continuations of one context are scored from the same position.
            other = random.choice(requests)
            score_from = other.logprobs.prompt_start
            tokens = (other.prompt_ids[: score_from + 1] + tokens)[:max_prompt]
        sampling = draw(SAMPLINGS) | {"min_tokens": random.randint(0, max_tokens)}
        requests.append(request(f"r{index}", tokens, max_tokens, score_from=score_from, **sampling))
    return requests, [random.choice([0, random.randrange(12)]) for _ in requests]
