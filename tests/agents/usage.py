"""How each agent is run without a terminal, and how the model calls its tools."""

from collections.abc import Callable
from typing import NamedTuple

from PIL import Image


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


class Usage(NamedTuple):
    start: list[str]  # The arguments before the first message.
    resume: list[str]  # Those before a later one.
    read: Callable
    read_image: Callable


# Codex's own sandbox does not start in every container, and the scripted commands are harmless.
_EXEC = ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]

USAGE = {
    "claude": Usage(
        start=["-p"],
        resume=["--continue", "-p"],
        read=lambda file: call("Read", file_path=str(file)),
        read_image=lambda file: call("Read", file_path=str(file)),
    ),
    "codex": Usage(
        start=_EXEC,
        resume=[*_EXEC, "resume", "--last"],
        read=lambda file: call("exec_command", cmd=f"cat {file.name}"),
        read_image=lambda file: call("view_image", path=str(file)),
    ),
    "opencode": Usage(
        start=["run"],
        resume=["run", "--continue"],
        read=lambda file: call("read", filePath=str(file)),
        read_image=lambda file: call("read", filePath=str(file)),
    ),
}
ADD_FILE = call("apply_patch", input="*** Begin Patch\n*** Add File: added.txt\n+A new line.\n*** End Patch\n")


def write_image(file):
    Image.new("RGB", (32, 32), "red").save(file)
    return file


def write_chapters(folder, count):
    """Writes files of about 2,000 tokens each. They differ, because an agent may skip a repeated read."""
    files = [folder / f"chapter{number}.txt" for number in range(count)]
    for file in files:
        file.write_text(f"In {file.stem}, the owl flies over the hill, looks for mice, and comes home late.\n" * 85)
    return files
