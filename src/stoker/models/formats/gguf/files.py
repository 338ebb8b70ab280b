"""Selects a GGUF model's files, and its companions, from a list of relative POSIX paths.

A companion is a file that is no model by itself: a vision projector, a draft head or an importance matrix.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Literal

Companion = Literal["mmproj", "mtp"]

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # as in llama.cpp
_NAME = re.compile(r"(?P<stem>.+?)(?:-(?P<part>\d{5})-of-(?P<count>\d{5}))?\.gguf", re.DOTALL)
_TAG = re.compile(
    r"(?<![a-z0-9])(?:ud-)?(?P<tag>[it]?q\d(?:_(?:\d|[klmps]|nl|x{1,2}[ls]))*|(?:b?f|fp)(?:16|32)|(?:mx|nv)fp4(?:_moe)?)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
_HEADS = "mtp|dflash|eagle3|dspark"
_HEAD = re.compile(rf"(?:^|/)(?P<kind>{_HEADS})(?:/|-[^/]*$)", re.IGNORECASE)
_MAYBE_HEAD = re.compile(rf"[-._](?:{_HEADS})[-.]")  # A whole model that includes its head may be named so too.
_FILLER = re.compile(r"mmproj|mtp|model|[^a-z0-9]")
_SNAPSHOT = re.compile(r".*/models--[^/]+/snapshots/[^/]+(?=/)")


def models(files: Collection[str]) -> dict[str, list[str]]:
    """Maps the first part of each complete model to all of its parts."""
    found = {}
    for name in sorted(files):
        if (match := _NAME.fullmatch(name)) and match["part"] in (None, "00001") and not companion_kind(name):
            parts = _parts(name)
            if parts and all(part in files for part in parts):
                found[name] = parts
    return found


def companion_kind(name: str) -> str:
    """Returns "" for a model."""
    last = PurePosixPath(name).name.lower()
    if "mmproj" in last:
        return "mmproj"
    if head := _HEAD.search(name):
        return head["kind"].lower()
    return "imatrix" if "imatrix" in last and not _tag(name) else ""  # With a tag, it was quantized by one.


def choose(files: Collection[str], variant: str | None) -> list[str]:
    """Returns the parts of the model that a tag, a file's name or a folder selects. There are none if it is unclear."""
    heads = [name for name in sorted(files) if f"/{name}".endswith(f"/{variant}") and companion_kind(name) == "mtp"]
    if heads:  # Only its whole name selects a head, which can be given as a draft model.
        return heads[:1]
    found = models(files)
    if variant is None:
        chosen = next(filter(None, (_select(found, tag) for tag in _DEFAULT_TAGS)), None)
        chosen = chosen or (certain[0] if len(certain := _certain(found)) == 1 else None)
    else:
        chosen = _select(found, variant)
    return found[chosen] if chosen else []


def variants(files: Collection[str]) -> dict[str, str]:
    """Maps the shortest variant that selects each model to the model's first part."""
    found = models(files)
    named = {}
    for name in found:
        last = PurePosixPath(_stem(name)).name
        spellings = (_tag(name), f"UD-{_tag(name)}", re.split("[-.]", last)[-1].upper(), last, name)
        named[next(one for one in spellings if one and _select(found, one) == name)] = name
    return named


def companion(files: Collection[str], model: str, kind: Companion) -> str | None:
    """Prefers the nearest folder. A projector is best at 16 bits, and a head at the model's own quantization."""
    folders = PurePosixPath(model).parents

    def distance(name: str) -> int | None:
        home = PurePosixPath(name).parent
        home = home.parent if home.name.lower() == kind else home
        return folders.index(home) if home in folders else None

    def rank(name: str) -> tuple[object, ...]:
        wanted = "F16" if kind == "mmproj" else _tag(model)
        same_model = _base_name(name) == _base_name(model)
        return distance(name), not same_model, _tag(name) != wanted, abs(_bits(_tag(name)) - _bits(wanted)), name

    names = [name for name in files if name.endswith(".gguf") and companion_kind(name) == kind]
    return min((name for name in names if distance(name) is not None), key=rank, default=None)


def companion_on_disk(model: Path, kind: Companion) -> Path | None:
    """Looks in the model's snapshot if it is in the Hugging Face cache, and otherwise beside it."""
    snapshot = _SNAPSHOT.match(model.as_posix())
    root = Path(snapshot[0]) if snapshot else model.parent
    patterns = ("**/*.gguf",) if snapshot else ("*.gguf", f"{kind}/*.gguf", f"{kind.upper()}/*.gguf")
    paths = [path for pattern in patterns for path in root.glob(pattern) if os.path.isfile(path)]  # noqa: PTH113
    files = {path.relative_to(root).as_posix() for path in paths}
    own = model.relative_to(root).as_posix()
    if not snapshot:
        # A folder may hold unrelated models, and another model's projector can fit this one without an error.
        is_alone = {_base_name(name) for name in _certain(models(files))} <= {_base_name(own)}
        files = {name for name in files if _base_name(name) in (_base_name(own), *[""] * is_alone)}
    found = companion(files - {own}, own, kind)
    return root / found if found else None


def _certain(found: Collection[str]) -> list[str]:
    """Leaves out the files that may be heads, unless all may be."""
    return [name for name in found if not _MAYBE_HEAD.search(PurePosixPath(name).name)] or list(found)


def _select(found: Collection[str], variant: str) -> str | None:
    wanted = variant.lower()
    if not re.search(_HEADS, wanted):
        found = _certain(found)
    ending = re.compile(rf"(?:^|[-._/]){re.escape(wanted)}$")
    in_folder = [name for name in found if name.lower().startswith(f"{wanted}/")]
    for names in (
        [name for name in found if name == variant],
        [name for name in found if _stem(name).lower() == _stem(wanted)],
        [name for name in found if ending.search(_stem(name).lower()) or ending.search(name.lower())],
        [name for name in found if wanted in (_tag(name).lower(), _tag(name, whole=True).lower())],
        in_folder if len(in_folder) == 1 else [],
    ):
        if names:
            return min(names, key=lambda name: (len(_stem(name)), len(name), name))
    return None


def _parts(name: str) -> list[str]:
    match = _NAME.fullmatch(name)
    if not match or not (count := match["count"]):
        return [name]
    return [f"{match['stem']}-{part:05}-of-{count}.gguf" for part in range(1, int(count) + 1)]


def _stem(name: str) -> str:
    return match["stem"] if (match := _NAME.fullmatch(name)) else name


def _tag(name: str, *, whole: bool = False) -> str:
    """Returns the last quantization in the path. With `whole`, it keeps Unsloth's prefix."""
    matches = list(_TAG.finditer(name))
    return matches[-1][0 if whole else "tag"].upper() if matches else ""


def _bits(tag: str) -> int:
    return int(digits[0]) if (digits := re.search(r"\d+", tag)) else 8


def _base_name(name: str) -> str:
    """What a model's files have in common, whatever their kind and quantization."""
    return _FILLER.sub("", _TAG.sub("", PurePosixPath(_stem(name)).name).lower())
