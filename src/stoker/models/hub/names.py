"""The ways to write the name of a model on the Hugging Face Hub."""

import re
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

_HOST = r"(?i:(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co)/"
_REPOSITORY = r"(?P<repository>\w[\w.-]{0,95}/\w[\w.-]{0,95})"  # The Hub allows no longer names.
_REVISION = r"\w[\w.+-]*(?:/\w[\w.+-]*)*"
_ID = re.compile(
    rf"(?P<host>{_HOST})?{_REPOSITORY}(?:@(?P<revision>{_REVISION}))?"
    rf"(?::(?P<variant>[^:@?#\x00]+))?(?(revision)|(?:@(?P<late>{_REVISION}))?)",
    re.ASCII,
)
_URL = re.compile(
    rf"{_HOST}{_REPOSITORY}(?:/(?P<view>tree|blob|resolve)/(?P<revision>refs/\w+/[^/?#]+|[^/?#]+)(?P<file>/[^?#]*)?)?/?"
    r"(?:\?(?P<query>[^#]*))?(?:#.*)?",
    re.ASCII,
)
_FILE = re.compile(rf"{_REPOSITORY}/(?P<variant>[^\x00]+\.gguf)", re.ASCII)
MAX_NAME_LENGTH = 1024
_OTHER_KINDS = ("datasets/", "spaces/", "collections/")


class HubName(NamedTuple):
    repository: str
    variant: str | None = None  # a quantization, an ONNX export, or a file or folder in the repository
    revision: str | None = None  # None for the main branch

    def __str__(self) -> str:
        revision, variant = f"@{self.revision}" if self.revision else "", f":{self.variant}" if self.variant else ""
        return f"{self.repository}{revision}{variant}"


def parse_hub_name(name: str) -> HubName | None:
    """Takes `org/name@REVISION:VARIANT`, the same after `hf.co/`, or the URL of a repository, folder or file."""
    if match := _URL.fullmatch(name):
        revision, variant = unquote(match["revision"] or "main"), unquote(match["file"] or "").strip("/")
        shown = parse_qs(match["query"] or "").get("show_file_info")
        variant = shown[0] if shown else variant
        if (shown or match["view"] != "tree") and not variant.endswith((".gguf", ".onnx")):
            variant = variant.rpartition("/")[0]  # such as config.json, which stands for the model in its folder
        if not re.fullmatch(_REVISION, revision, re.ASCII) or match["repository"].startswith(_OTHER_KINDS):
            return None
    elif (match := _ID.fullmatch(name)) and not has_hub_host(match["repository"]):
        revision, variant = match["revision"] or match["late"], match["variant"]
        if not match["host"] and not variant and name.endswith(".gguf"):  # It is a mistyped path.
            return None
    else:
        return None
    is_plain = not variant or variant == "latest"  # Ollama's clients add that tag.
    return HubName(match["repository"], None if is_plain else variant, None if revision == "main" else revision)


def parse_file_name(name: str) -> HubName | None:
    """Takes `org/name/FILE.gguf`, which is LM Studio's name for a file."""
    match = _FILE.fullmatch(name)
    return HubName(match["repository"], match["variant"]) if match else None


def has_hub_host(name: str) -> bool:
    return bool(re.match(_HOST, name))


def same_model(name: str, other: str) -> bool:
    """Whether two names are spellings of one model. It never looks at the disk."""
    return plain_name(name) == plain_name(other)


def match_name(name: str, names: Collection[str]) -> str | None:
    """Returns the one of `names` that `name` spells. Any client may send `name`, so a long one is not parsed."""
    if name in names:
        return name
    return next((one for one in names if same_model(name, one)), None) if len(name) <= MAX_NAME_LENGTH else None


def plain_name(name: str) -> str:
    """Returns the same text for all spellings of a name. The Hub ignores the case of a repository's name."""
    if hub := parse_hub_name(name):
        return str(hub._replace(repository=hub.repository.lower(), variant=hub.variant and hub.variant.upper()))
    return name.removesuffix(":latest")
