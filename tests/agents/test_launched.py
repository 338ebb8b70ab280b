"""Claude Code, Codex and opencode keep working, and keep hitting the prefix cache, through a whole session."""

from itertools import pairwise

import pytest

from stoker.client.agents import AGENTS
from tests.agents.harness import Sandbox, run_with_agents
from tests.agents.usage import ADD_FILE, USAGE, call, write_chapters, write_image

SLACK = 64  # A request may prefill this many tokens that are not new.


def assert_warm(requests):
    for earlier, later in pairwise(requests):
        assert later.cached_tokens >= earlier.prompt_tokens + earlier.completion_tokens - SLACK, (earlier, later)


def assert_system_prompt_cached(request):
    assert request.cached_tokens >= request.system_tokens - SLACK, request


def session(agent, model, folder):
    sandbox, usage, context = Sandbox(folder, model), USAGE[agent], AGENTS[agent].min_context
    project = sandbox.project
    start, resume = (["stoker", "launch", agent, *arguments, "Go on."] for arguments in (usage.start, usage.resume))
    first_chapter, *chapters = write_chapters(project, 11)
    own_calls = {"claude": [call("ToolSearch", query="select:NotebookEdit")], "codex": [ADD_FILE]}.get(agent, [])
    pictures = [write_image(project / name) for name in ("red.png", "red.pdf")]

    with sandbox.serving(context):
        first = sandbox.turn(start, [usage.read(first_chapter), *own_calls])
        second = sandbox.turn(resume, [usage.read_image(file) for file in pictures])
    with sandbox.serving(context):
        third = sandbox.turn(resume, [usage.read(file) for file in chapters])
        if agent != "opencode":  # Its system prompt names the folder.
            (other := sandbox.folder / "other").mkdir()
            assert_system_prompt_cached(*sandbox.turn(start, [], other))

    first = [request for request in first if not request.is_title_or_summary]
    assert first[0].prompt_tokens == pytest.approx(AGENTS[agent].prompt_tokens, rel=0.2), first[0]
    assert "In chapter0, the owl" in first[1].prompt
    assert not any(request.warnings for request in first), first
    if agent == "claude":
        assert ["notebook_path" in request.prompt for request in first] == [False, False, True]
        assert "WebSearch" not in first[0].prompt
    if agent == "codex":
        assert (project / "added.txt").read_text() == "A new line.\n"

    compaction = next(index for index, request in enumerate(third) if request.is_title_or_summary)
    before, after = third[compaction - 1], third[compaction + 1]
    assert_warm(first + second + third[:compaction])
    assert before.prompt_tokens > max(context * 0.6, after.prompt_tokens), third
    assert_system_prompt_cached(after)


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS)
def test_a_session_stays_warm_in_the_least_context_that_launch_accepts(agent, model, tmp_path):
    run_with_agents(session, agent, model, tmp_path)
