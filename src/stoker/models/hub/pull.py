"""What `stoker pull` and /api/pull do: download or update a model, and check that it can run."""

from collections.abc import Callable
from pathlib import Path

from stoker.errors import ModelError
from stoker.models.hub.installed import weight_files
from stoker.models.hub.locate import Located, fetch_companion, find_on_disk, locate
from stoker.models.hub.names import HubName, parse_hub_name
from stoker.models.hub.repository import COMMIT, cache_root, commit_of, owner_of
from stoker.models.reader import open_checkpoint
from stoker.models.runnable import check_runnable
from stoker.models.runtime_choice import SLOW_FALLBACK, built_for_accelerator
from stoker.options import format_size


def pull_model(name: str, note: Callable[[str], object], *, takes_paths: bool = True) -> Located:
    """Downloads what is not on disk. `note` gets each sentence that the user should read."""
    if found := find_on_disk(name):
        try:
            fetch_companion(name, found, "mmproj")
        except ModelError as error:  # The model is complete without its projector, so pulling it works offline.
            note(f"no projector was added to {name}: {error}")
    model = locate(name, takes_paths=takes_paths)
    try:
        checkpoint = open_checkpoint(model.path)
    except ModelError as error:
        if not model.path.is_relative_to(cache_root()):
            raise
        raise ModelError(f"{error}; to download it again, first run: stoker remove {name}") from None
    runtime = check_runnable(checkpoint, None)
    if runtime == "mlx" and not built_for_accelerator(runtime):
        note(f"{name} runs only on the mlx runtime. {SLOW_FALLBACK}")
    return model


def update_model(name: str) -> str | None:
    """Downloads a newer revision of a model that is on disk, and returns a sentence that says whether there was one.

    The earlier revision's files stay, because a running server or another program may be using them.
    """
    from stoker.models.hub.model_download import download_model, is_newest

    if not (old := find_on_disk(name)):
        return None
    if (owner := owner_of(old)) or not (hub_name := parse_hub_name(name)):
        return f"{name} belongs to {owner}, and can be updated only there"
    if COMMIT.fullmatch(hub_name.revision or ""):
        return f"{name} names a commit, so it has no newer revision"
    try:
        new = old if is_newest(hub_name, old) else download_model(hub_name, None)
    except ModelError as error:
        raise type(error)(f"{name} is on disk, but could not be updated: {error}") from None
    if new == old:
        return f"{name} is up to date, at commit {commit_of(old)[:7]}"
    change = f"{name} was updated from commit {commit_of(old)[:7]} to {commit_of(new)[:7]}"
    return f"{change}; {_describe_earlier_weights(hub_name, old, new)}"


def _describe_earlier_weights(name: HubName, old: Path, new: Path) -> str:
    unused = {file.resolve() for file in weight_files(old)} - {file.resolve() for file in weight_files(new)}
    if not unused:
        return "its weights are the same"
    size = format_size(sum(file.stat().st_size for file in unused))
    return f"its earlier weights ({size}) stay until you remove {name._replace(revision=commit_of(old))}"
