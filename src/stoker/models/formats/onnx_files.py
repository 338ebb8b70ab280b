"""Selects an ONNX model's files from a list of relative POSIX paths."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

GENAI_CONFIG = "genai_config.json"
DEFAULT_VARIANT = "fp32"
_GRAPH = re.compile(r"(?:onnx/)?(?:model|decoder_model_merged)(?:_(?P<variant>[\w.-]+))?\.onnx")


def variants(files: Collection[str]) -> dict[str, str]:
    """Maps each variant's name to its folder if it is a GenAI export, and otherwise to its graph."""
    folders = sorted(str(path.parent) for path in map(PurePosixPath, files) if path.name == GENAI_CONFIG)
    folders = [folder for folder in folders if any(name.endswith(".onnx") for name in _within(files, folder))]
    found: dict[str, str] = {}
    for folder in folders:
        last = PurePosixPath(folder).name or DEFAULT_VARIANT
        ambiguous = sum(PurePosixPath(other).name == last for other in folders) > 1
        found[folder.replace("/", ".") if ambiguous else last] = folder
    for name in sorted(files, key=lambda name: (len(name), name)):
        if (match := _GRAPH.fullmatch(name)) and str(PurePosixPath(name).parent) not in folders:
            found.setdefault(match["variant"] or DEFAULT_VARIANT, name)
    return found


def choose(files: Collection[str], variant: str | None) -> str | None:
    """Also accepts a folder's dotted path, because the cache may lack the folder that made its name ambiguous."""
    found = {name.lower(): path for name, path in variants(files).items()}
    if variant is None and len(found) == 1:
        return next(iter(found.values()))
    found |= {path.lower().replace("/", "."): path for path in found.values()}
    return found.get((variant or DEFAULT_VARIANT).lower().replace("/", "."))


def parts(files: Collection[str], chosen: str) -> list[str]:
    """Returns the files of a graph or of a GenAI folder."""
    if not chosen.endswith(".onnx") or chosen not in files:
        return _within(files, chosen)
    return sorted(name for name in files if re.fullmatch(rf"{re.escape(chosen)}([._]data(_\d+)?)?", name))


def with_data(graph: Path) -> tuple[Path, ...]:
    """Returns a graph on disk, followed by its external data files."""
    graph.stat()  # raises if it is missing
    names = [file.name for file in graph.parent.iterdir()]
    return graph, *(graph.with_name(name) for name in parts(names, graph.name) if name != graph.name)


def _within(files: Collection[str], folder: str) -> list[str]:
    return sorted(name for name in files if str(PurePosixPath(name).parent) == folder)
