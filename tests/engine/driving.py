"""Running requests through an engine in this process."""

import concurrent.futures
from collections import defaultdict
from dataclasses import dataclass, field

from hypothesis import strategies as st
from msgspec import structs

from stoker.wire.messages import GenerateRequest, SamplingParams


def request(rid, tokens, max_tokens=8, *, score_from=-1, top=2, **sampling):
    return GenerateRequest(
        rid=rid,
        input_ids=list(tokens),
        sampling_params=SamplingParams(max_new_tokens=max_tokens, **{"seed": 1, **sampling}),
        return_logprob=True,
        logprob_start_len=score_from,
        top_logprobs_num=top,
    )


def resumed(original, output):
    extras = (original.sampling_params.custom_params or {}) | {"resumed": len(output)}
    params = structs.replace(original.sampling_params, custom_params=extras)
    return structs.replace(original, input_ids=original.input_ids + output, sampling_params=params)


@dataclass
class Outcome:
    """Two outcomes are equal if all their bits are, whatever came from the cache or from drafts."""

    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    prompt_scores: list = field(default_factory=list)
    finish: dict | None = None
    completion_tokens: int = 0
    cached: int = field(default=0, compare=False)
    speculation: dict | None = field(default=None, compare=False)

    def add(self, row):
        assert self.finish is None, "a row came after the final one"
        self.tokens += row.token_ids
        self.scores += zip(row.logprobs, row.top_logprobs, row.top_ids, strict=True)
        self.prompt_scores += zip(row.prompt_logprobs, row.prompt_top_logprobs, row.prompt_top_ids, strict=True)
        self.finish, self.completion_tokens, self.cached = row.finish_details, row.completion_tokens, row.cached_tokens
        self.speculation = (self.finish or {}).pop("speculation", None)


def run(engine, requests, arrivals=None, aborts=()):
    """`arrivals` gives each request's step, and `aborts` holds (step, id) pairs. Returns outcomes by id."""
    arrivals = arrivals or [0] * len(requests)
    outcomes = defaultdict(Outcome)
    for step in range(20_000):
        rows = [row for at, one in zip(arrivals, requests, strict=True) if at == step for row in engine.add(one)]
        rows += engine.abort([rid for at, rid in aborts if at == step])
        concurrent.futures.wait(engine._preparing.values())  # so that no step depends on the clock
        for row in rows + engine.step():
            outcomes[row.rid].add(row)
        if engine.idle and step >= max(arrivals):
            return outcomes
    raise AssertionError("the engine makes no progress")


def run_one(engine, one):
    return run(engine, [one])[one.rid]


SAMPLINGS = st.fixed_dictionaries(
    {"seed": st.integers(0, 2**64 - 1), "temperature": st.sampled_from([0, 0.3, 1.0])},
    optional={
        "top_k": st.integers(1, 12),
        "top_p": st.floats(0.1, 1),
        "min_p": st.floats(0, 0.3),
        "frequency_penalty": st.floats(-1, 1),
        "presence_penalty": st.floats(-1, 1),
        "repetition_penalty": st.floats(0.5, 2),
        "logit_bias": st.just({"5": 2.0, "7": -3.0}),
        "stop_token_ids": st.just([9]),
        "ignore_eos": st.booleans(),
    },
)


@st.composite
def crowds(draw, *, vocab, longest_prompt, longest_reply, most=6):
    """Requests that share prefixes of every length, with the steps at which they arrive."""
    random = draw(st.randoms(use_true_random=True))
    common = random.choices(range(vocab), k=longest_prompt)
    requests = []
    for index in range(draw(st.integers(1, most))):
        length = random.randint(1, longest_prompt)
        shared = random.choice([0, length, random.randint(0, length)])
        tokens = common[:shared] + random.choices(range(vocab), k=length - shared)
        max_tokens = random.randint(0, longest_reply)
        score_from = random.choice([-1, -1, 0, random.randrange(length)])
        sampling = draw(SAMPLINGS) | {"min_new_tokens": random.randint(0, max_tokens)}
        requests.append(request(f"r{index}", tokens, max_tokens, score_from=score_from, **sampling))
    return requests, [random.choice([0, random.randrange(12)]) for _ in requests]
