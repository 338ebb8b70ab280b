"""Helpers for a frontend that listens for external engines."""

from contextlib import closing, contextmanager

from stoker.engine_client.supervisor import Supervisor
from stoker.generation.pipeline import Pipeline
from stoker.library.model import Model
from stoker.models.hub.locate import locate
from stoker.options import EngineOptions
from tests.engine.driving import request

SCORED = {"seed": 5, "temperature": 0.9, "logprobs": True, "top_logprobs": 2, "ignore_eos": True}


@contextmanager
def listening(path, listen="tcp://127.0.0.1:0", **options):
    with closing(Supervisor(locate(path), EngineOptions(listen=listen, **options))) as engines:
        yield engines


def model_over(engines):
    return Model(Pipeline(engines))


def prompt(seed, length):
    return [3 + (seed * 7919 + position * position * (seed + 1)) % 251 for position in range(length)]


def pinned(rank, rid="pinned", max_tokens=1):
    one = request(rid, [3], max_tokens, ignore_eos=True)
    one.data_parallel_rank = rank
    return one
