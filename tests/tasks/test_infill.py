import itertools
import random

import pytest

from stoker.generation.frames import Delta, Frame, Usage, aggregate
from stoker.models.tokenizers.gguf import gguf_tokenizer
from stoker.models.tokenizers.loading import folder_tokenizer
from stoker.tasks.infill import ResultCache
from stoker.tasks.line_limits import LineLimiter, LineLimits
from stoker.text.fim import trim_prefix
from tests.models.vocabularies import PIECES, sentencepiece_metadata

USAGE = Usage(prompt_tokens=1, cached_tokens=0, completion_tokens=0)


def windows(lines):
    """Yields the prefixes that an editor sends as the cursor moves down, each with its first line's number."""
    for first in range(len(lines) - 256):
        yield first, "".join(f"{line}\n" for line in lines[first : first + 256])


@pytest.mark.parametrize("filler", [[], ["", "}", "}"], ["", "\r"] * 4], ids=["distinct", "brackets", "blank"])
def test_a_sliding_window_moves_the_start_once_in_some_32_lines(filler):
    rng = random.Random(0)
    lines = [rng.choice([*filler, f"é = {rng.randrange(999)}"]) for _ in range(2000)]
    starts = []
    for first, prefix in windows(lines):
        kept, omitted = trim_prefix(prefix)
        assert (omitted < 64, kept) == (True, prefix.split("\n", omitted)[-1])
        starts.append(first + omitted)
    assert starts == sorted(starts)
    assert 24 < len(starts) / len(set(starts)) < 42


def test_a_window_over_repeated_lines_keeps_its_text():
    assert len({trim_prefix(prefix)[0][:600] for _, prefix in windows(["a();", "", "b();"] * 120)}) == 1


def test_the_start_does_not_depend_on_the_end_and_a_short_prefix_stays_whole():
    lines = [f"x = {number}\n" for number in range(400)]
    short = "".join(lines[:255]) + "y"
    assert trim_prefix(short) == (short, 0)
    (omitted,) = {trim_prefix("".join(lines[:end]) + "y")[1] for end in (256, 257, 400)}
    assert omitted > 0


def test_the_cache_evicts_the_least_recently_used():
    def frames(size):
        return [Frame(choices=[Delta(index=0, text="x" * size)], usage=USAGE, last=True)]

    cache = ResultCache(max_bytes=25_000)
    cache.put(b"a", frames(10_000))
    cache.put(b"b", frames(10_000))
    assert cache.get(b"a") == frames(10_000)
    cache.put(b"c", frames(10_000))
    cache.put(b"huge", frames(30_000))
    assert [key for key in (b"a", b"b", b"c", b"huge") if cache.get(key)] == [b"a", b"c"]


@pytest.mark.parametrize(
    ("text", "kept"),
    [("x\n    é\n  y = 2", "x\n    é\n  "), ("x\n    y\n\n    z", "x\n    y\n"), ("x\n    y", "x\n    y")],
)
def test_the_indent_limit_does_not_depend_on_grouping(small_model_path, text, kept):
    tokenizer = folder_tokenizer(small_model_path)
    ids, results = tokenizer.encode(text), set()
    for cuts in itertools.combinations(range(len(ids) + 1), 2):
        limiter, frames = LineLimiter(LineLimits(min_indent=4), tokenizer, 1), []
        for start, end in itertools.pairwise([0, *cuts, None]):
            piece, reason = tokenizer.decode(ids[start:end]), "stop" if end is None else None
            delta = Delta(index=0, token_ids=ids[start:end], data=piece.encode(), text=piece, finish_reason=reason)
            if not (frames and frames[-1].last):
                frames.append(limiter(Frame(choices=[delta], usage=USAGE, last=end is None)))
        reply = aggregate("", frames)
        assert reply.usage.completion_tokens == len(reply.token_ids)
        results.add((reply.text, reply.finish_reason, len(reply.token_ids)))
    assert [result[:2] for result in results] == [(kept, "stop" if kept == text else "length")]


def test_no_merge_leads_to_a_marker_that_a_file_lists_as_ordinary():
    pieces = [*PIECES, "P", "R", "E", "▁<", "PR", "PRE", "▁<PRE", "▁<PRE>", "▁<SUF>", "▁<MID>"]
    tokens = ["<unk>", "<s>", "</s>", *pieces]
    kinds, scores = [2, 3, 3] + [1] * len(pieces), [-float(rank) for rank in range(len(tokens))]
    tokenizer = gguf_tokenizer(sentencepiece_metadata(tokens=tokens, token_type=kinds, scores=scores))
    assert tokenizer.fim.prefix == tokens.index("▁<PRE>")
    assert [tokens[token] for token in tokenizer.encode_marked("hi <PRE>")] == ["▁hi", "▁<PRE", ">"]
