"""Seeded replies, reduced to digests of their bits."""

import base64
import hashlib
import json
from pathlib import Path

import msgspec

import stoker
from stoker.models.hub.locate import locate
from stoker.tasks.turns.store import open_store
from tests.conftest import SMALL_MODEL
from tests.fim_models import write_fim_model
from tests.golden.cases import portable_weights
from tests.runtimes.native.families.pooling import write_pooler
from tests.runtimes.native.families.tiny import write_family
from tests.runtimes.native.families.vision import WRITERS

RECORDED = Path(__file__).parent / "replies.json"
_SEEDED = {"seed": 7, "temperature": 0.9, "max_tokens": 24, "logprobs": True, "top_logprobs": 3}
_QUESTION = [{"role": "user", "content": "Name a river."}]
_GIF = base64.b64decode("R0lGODlhAgACAIEAAP8AAAD/AAAA/////ywAAAAAAgACAAAIBwABBBAwICAAOw==")


def _digest(completion):
    choices = [
        (choice.token_ids, choice.text, choice.finish_reason, choice.logprobs, choice.token_ids_logprobs)
        for choice in completion.result().choices
    ]
    return hashlib.sha256(msgspec.msgpack.encode(choices)).hexdigest()[:32]


def _with_tokenizer(folder):
    tokenizer = write_fim_model(folder.with_name("tokenizer"), "qwen") / "tokenizer.json"
    tokenizer.rename(folder / tokenizer.name)
    return folder


def real_model(_folder):
    filters = {"top_k": 40, "top_p": 0.9, "min_p": 0.02, "logit_bias": {198: -5}}
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.25, "min_tokens": 8}
    schema = {"type": "object", "properties": {"river": {"type": "string"}}, "required": ["river"]}
    with stoker.load(locate(SMALL_MODEL).path, context=256) as model:
        return {
            "filters": _digest(model.chat(_QUESTION, **_SEEDED, **filters, n=2)),
            "penalties": _digest(model.chat(_QUESTION, **_SEEDED, **penalties, stop=".")),
            "schema": _digest(model.chat(_QUESTION, **_SEEDED, json_schema=schema)),
            "echo": _digest(model.complete("The Nile is", echo=True, token_ids_logprob=[5, 6], **_SEEDED)),
        }


def families(folder):
    """One family has sliding windows, and the other has recurrent layers and experts."""
    digests = {}
    for family, config, options in (
        ("gemma4", {"vocab_size_per_layer_input": 320}, {"weights": "q4"}),
        ("qwen3_5_moe", {}, {"kv_bits": 16}),
    ):
        path = _with_tokenizer(write_family(family, folder / family, vocab_size=320, **config))
        with stoker.load(path, context=256, **options) as model:
            digests[family] = _digest(model.complete(list(range(3, 90)), ignore_eos=True, **_SEEDED))
    return digests


def images(folder):
    """A stored turn must match too, or sessions that a release has stored could not be continued."""
    question = [{"role": "user", "content": [{"type": "image", "image": _GIF}, {"type": "text", "text": "What?"}]}]
    results = {}
    for family, write in WRITERS.items():
        with stoker.load(write(folder / family)) as model:
            session = model.session()
            results[family] = _digest(session.chat(question, ignore_eos=True, **_SEEDED))
            stored = open_store().path(session.id, None)[-1].content
            results[f"{family} turn"] = json.loads(msgspec.json.encode(msgspec.structs.replace(stored, reply={})))
    return results


def embeddings(folder):
    with stoker.load(_with_tokenizer(write_pooler("bert_mean", folder / "bert", vocab_size=320))) as model:
        vectors = model.embed(["The Nile", "is a river."]).vectors
    return {"vectors": hashlib.sha256(vectors.tobytes()).hexdigest()[:32]}


CASES = {case.__name__: portable_weights(case) for case in (real_model, families, images, embeddings)}
