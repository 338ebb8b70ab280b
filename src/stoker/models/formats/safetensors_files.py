"""Chooses the safetensors files that hold a model, in a folder or in a repository's listing."""

import os
import re
from collections.abc import Set
from pathlib import Path
from typing import Annotated

import msgspec

from stoker.models.checkpoint import FileName, read_json_as

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
_SHARD = re.compile(r"(model[^/]*-)(\d{1,9})(-of-(\d{1,9})\.safetensors)")


class _Index(msgspec.Struct):
    weight_map: Annotated[dict[str, FileName], msgspec.Meta(min_length=1)]


def weight_choices(folder: Path, present: Set[str]) -> list[list[str]]:
    """Returns each complete set of files that may be the model, or else the one set that lacks a file.

    `folder` has the index, if `present` names one. A converter may copy the original's index, which then names files
    of another checkpoint.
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
    # If a set has a file of the index, the index describes it, and what is missing must be reported.
    sets = [names for names in _weight_sets(present) if not set(names) & set(listed)]
    complete = [names for names in sets if present >= set(names)]
    return complete or (sets[:1] if present.isdisjoint(listed) else []) or [listed or [SINGLE]]


def _weight_sets(present: Set[str]) -> list[list[str]]:
    """Returns the files of each checkpoint that has any in the folder."""
    sets = {SINGLE: [SINGLE]} if SINGLE in present else {}
    for shard in filter(None, map(_SHARD.fullmatch, sorted(present))):
        if (key := shard[1] + shard[3]) not in sets:
            first = 0 if int(shard[2]) == 0 else 1  # Some begin at 0, and of those some still end at the count.
            count = min(int(shard[4]), len(present) + 1)
            names = [f"{shard[1]}{number:0{len(shard[2])}}{shard[3]}" for number in range(first, count + 1)]
            sets[key] = names[:-1] if first == 0 and names[-1] not in present else names
    return [names for names in sets.values() if names]
