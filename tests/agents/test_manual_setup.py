"""The set-ups in docs/clients.md work as printed."""

import re
from pathlib import Path

import pytest

from tests.agents.harness import Sandbox, run_with_agents
from tests.agents.usage import ADD_FILE, USAGE, write_chapters, write_image

PAGE = (Path(__file__).parents[2] / "docs/clients.md").read_text()
HEADINGS = {"claude": "Claude Code", "codex": "Codex", "opencode": "opencode"}


def session(agent, model, folder):
    sandbox, usage = Sandbox(folder, model), USAGE[agent]
    project = sandbox.project
    section = PAGE.split(f"\n## {HEADINGS[agent]}\n")[1].split("\n## ")[0]
    command = found[1].split() if (found := re.search(r"Then run `(.+?)`", section)) else [agent]
    calls = [usage.read_image(write_image(project / "red.png")), *map(usage.read, write_chapters(project, 13))]

    with sandbox.serving(re.search(r"assume `stoker serve MODEL --context (\d+)`", PAGE)[1]):
        for name, content in re.findall(r"In `(\S+)`:\n\n```\w+\n(.*?)```", section, re.DOTALL):
            with (project / name.replace("~", str(sandbox.home))).open("a") as file:
                file.write(content.replace("8377", sandbox.environment["STOKER_PORT"]))
        requests = sandbox.turn([*command, *usage.start, "Go on."], [ADD_FILE] * (agent == "codex") + calls)

    assert not requests[0].warnings, requests
    assert any("In chapter0, the owl" in request.prompt for request in requests)
    assert sum(request.is_title_or_summary for request in requests[2:]) in (1, 2), (
        requests
    )  # The first two may ask for a title.
    assert (project / "added.txt").exists() == (agent == "codex")


@pytest.mark.slow
@pytest.mark.parametrize("agent", HEADINGS)
def test_the_documented_setup_lasts_through_a_compaction(agent, model, tmp_path):
    run_with_agents(session, agent, model, tmp_path)
