"""With the same noise, Stoker draws the token that llama.cpp's own chain of samplers would."""

import ctypes
import random

import numpy as np
import pytest

from stoker.engine.sampling.sampler import Sampler
from stoker.engine.sampling.words import compile_words
from stoker.engine.vocabulary import Vocabulary
from stoker.models.tokenizers.gguf import gguf_tokenizer
from stoker.protocol.sampling import SAMPLER_DEFAULTS
from stoker.runtimes.cpu_sampler import CpuSampler
from stoker.runtimes.sampling import SampleRequest
from tests.engine.driving import request
from tests.extras import need
from tests.kernels.reference.sampling import gumbel_noise, mix
from tests.runtimes.contract.llamacpp_subject import NEEDS
from tests.runtimes.native.families.gguf_writer import plain_vocabulary, write

need(NEEDS, "llamacpp")

import llama_cpp as api  # noqa: E402

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
VOCAB = 300
LENGTH = 60
CASES = [
    {"typical_p": 0.3},
    {"typical_p": 0.9, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
    {"top_n_sigma": 1.0},
    {"top_n_sigma": 2.0, "top_p": 0.7},
    {"xtc_probability": 1.0, "xtc_threshold": 0.05},
    {"xtc_probability": 1.0, "min_p": 0.1},
    {"dynatemp_range": 1.5},
    {"dynatemp_range": 0.6, "dynatemp_exponent": 2.5, "temperature": 0.8, "top_k": 20, "top_p": 0.9},
    {"dynatemp_range": 1.0, "temperature": 0.0, "xtc_probability": 1.0},
    {"repetition_penalty": 1.5, "repeat_last_n": 4},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.9, "repeat_last_n": 8},
    {"dry_multiplier": 0.8},
    {"dry_multiplier": 2.0, "dry_base": 1.2, "dry_allowed_length": 1, "dry_penalty_last_n": 15},
    {"dry_multiplier": 1.0, "dry_allowed_length": 1, "dry_sequence_breakers": ["ab", "c"]},
]


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    metadata = {"general.architecture": "llama"} | plain_vocabulary(VOCAB)
    file = write(tmp_path_factory.mktemp("samplers") / "vocabulary.gguf", metadata, {})
    params = api.llama_model_default_params()
    params.vocab_only = True
    model = api.llama_model_load_from_file(bytes(file), params)
    yield Vocabulary(gguf_tokenizer(metadata), VOCAB, frozenset()), api.llama_model_get_vocab(model)
    api.llama_model_free(model)


def peer_candidates(vocab, params, logits, tokens):
    def values(*names):
        return [LENGTH if params[name] == -1 else params[name] for name in names]

    breakers = [breaker.encode() for breaker in params["dry_sequence_breakers"]]
    dry = values("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n")
    chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
    for sampler in [
        api.llama_sampler_init_penalties(
            VOCAB, *values("repeat_last_n", "repetition_penalty", "frequency_penalty", "presence_penalty")
        ),
        api.llama_sampler_init_dry(vocab, *dry, (ctypes.c_char_p * len(breakers))(*breakers), len(breakers)),
        api.llama_sampler_init_top_n_sigma(params["top_n_sigma"]),
        api.llama_sampler_init_top_k(params["top_k"]),
        api.llama_sampler_init_typical(params["typical_p"], 0),
        api.llama_sampler_init_top_p(params["top_p"], 0),
        api.llama_sampler_init_min_p(params["min_p"], 0),
        api.llama_sampler_init_xtc(*values("xtc_probability", "xtc_threshold"), 0, 0),
        api.llama_sampler_init_temp_ext(*values("temperature", "dynatemp_range", "dynatemp_exponent")),
    ]:
        api.llama_sampler_chain_add(chain, sampler)
    for token in tokens:
        api.llama_sampler_accept(chain, token)
    candidates = np.zeros(VOCAB, CANDIDATE)
    candidates["id"], candidates["logit"] = np.arange(VOCAB), logits
    array = api.llama_token_data_array(candidates.ctypes.data_as(api.llama_token_data_p), VOCAB, -1, False)
    api.llama_sampler_apply(chain, ctypes.byref(array))
    api.llama_sampler_free(chain)
    return np.frombuffer(ctypes.string_at(array.data, array.size * CANDIDATE.itemsize), CANDIDATE)


@pytest.mark.parametrize("fields", CASES, ids=str)
def test_each_token_equals_that_of_llamacpps_samplers(vocabularies, fields):
    vocabulary, peer_vocab = vocabularies
    letters = [vocabulary.tokens.index(letter.encode()) for letter in "aaabbbccd:"]
    sample, rng = CpuSampler.with_threads(1), np.random.default_rng(0)
    words = compile_words(fields, vocabulary)
    differs_from_plain = 0
    for seed in range(8):
        tokens = random.Random(seed).choices(letters, k=LENGTH)
        sampler = Sampler(request("a", tokens[:10], seed=seed, **fields), (None, None), None, words, LENGTH)
        for length in range(20, LENGTH):
            logits = np.float32(rng.standard_normal(VOCAB) * 1.5)
            logits[letters] += 4
            (drawn,) = sample([SampleRequest(sampler.draw(logits, tokens[:length], [], None))])
            kept = peer_candidates(peer_vocab, SAMPLER_DEFAULTS | fields, logits, tokens[:length])
            noise = gumbel_noise(np.arange(VOCAB), mix(mix(seed) ^ length))
            assert drawn.token == kept["id"][np.argmax(kept["logit"] + noise[kept["id"]])]
            differs_from_plain += drawn.token != np.argmax(logits + noise)
    assert differs_from_plain > 5
