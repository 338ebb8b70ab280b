"""Chooses the safetensors files that hold a model, in a folder or in a repository's listing."""

import os
import re
from collections.abc import Collection, Set
from pathlib import Path
from typing import Annotated

import msgspec

from stoker.models.checkpoint import FileName, read_json_as

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
SHARD_GLOB = "model*-of-*.safetensors"
_SHARD = re.compile(r"(model[^/]*-)(\d{1,9})(-of-(\d{1,9})\.safetensors)")
_PICKLED = "pickled PyTorch weights", "save the model again with transformers, which writes safetensors"
_ORIGINAL = "use the model that it was converted from"
_OTHER_WEIGHTS = {
    "pytorch_model.bin": _PICKLED,
    "pytorch_model.bin.index.json": _PICKLED,
    "model.bin": ("weights for CTranslate2 or faster-whisper", _ORIGINAL),
    **dict.fromkeys(("weights.npz", "weights.safetensors"), ("weights in MLX's own layout", _ORIGINAL)),
}


class _Index(msgspec.Struct):
    weight_map: Annotated[dict[str, FileName], msgspec.Meta(min_length=1)]


def candidate_weight_sets(folder: Path, present: Set[str]) -> list[list[str]]:
    """Returns each complete set of files that may be the model, given the names that are `present`.

    If none is complete, returns one incomplete set, so that the caller can name the missing file. The index is read
    from `folder`. It may be stale, because a converter can copy the original's.
    """
    if INDEX in present:
        listed = sorted(set(read_json_as(folder / INDEX, _Index).weight_map.values()))
        # An index may name files in subfolders, which `present` need not list. Path.exists raises on a long name.
        if all(name in present or os.path.exists(folder / name) for name in listed):  # noqa: PTH110
            return [listed]
    elif SINGLE in present:
        return [[SINGLE]]
    else:
        listed = []
    # An index that shares a file with a set is not stale, so its missing files are an error.
    sets = [names for names in _weight_sets(present) if not set(names) & set(listed)]
    if complete := [names for names in sets if present >= set(names)]:
        return complete
    is_stale = present.isdisjoint(listed)
    return sets[:1] if sets and is_stale else [listed or [SINGLE]]


def explain_other_weights(present: Collection[str]) -> str:
    """If a model has weights only in a format that is not read, returns a sentence without its subject."""
    if INDEX not in present and not _weight_sets(set(present)):
        for name, (kind, advice) in _OTHER_WEIGHTS.items():
            if name in present:
                return f"has {name} instead of {SINGLE}, and Stoker reads no {kind}; {advice}"
    return ""


def _weight_sets(present: Set[str]) -> list[list[str]]:
    """Returns the files of each checkpoint that has any in the folder."""
    sets = {SINGLE: [SINGLE]} if SINGLE in present else {}
    for shard in filter(None, map(_SHARD.fullmatch, sorted(present))):
        if (key := shard[1] + shard[3]) not in sets:
            first = 0 if int(shard[2]) == 0 else 1  # Shards are numbered 1 to N, 0 to N - 1, or 0 to N.
            count = min(int(shard[4]), len(present) + 1)
            names = [f"{shard[1]}{number:0{len(shard[2])}}{shard[3]}" for number in range(first, count + 1)]
            sets[key] = names[:-1] if first == 0 and names[-1] not in present else names
    return [names for names in sets.values() if names]
