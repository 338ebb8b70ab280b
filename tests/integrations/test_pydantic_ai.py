import asyncio
from typing import Literal

import pytest

import stoker
from tests.extras import need

GREEDY = {"temperature": 0, "max_tokens": 60}


@pytest.fixture(scope="module")
def ai():
    need("pydantic_ai", "pydantic-ai")
    import pydantic_ai

    return pydantic_ai


@pytest.fixture(scope="module")
def model(ai, small_model_path):
    from stoker.pydantic_ai import StokerModel

    with stoker.load(small_model_path, speculate="lookup") as loaded:
        yield StokerModel(loaded, settings=GREEDY)


def test_a_reply_streams_and_its_next_turn_reports_cache_and_speculation(ai, model):
    agent = ai.Agent(model, instructions="You are a helpful assistant who answers in one sentence.")

    async def stream():
        async with agent.run_stream("What is the capital of France?") as run:
            return [piece async for piece in run.stream_text(delta=True, debounce_by=None)], run.all_messages()

    pieces, history = asyncio.run(stream())
    assert len(pieces) > 3
    assert "".join(pieces) == agent.run_sync("What is the capital of France?").output
    assert "Paris" in "".join(pieces)

    response = agent.run_sync("What is the capital of Italy?", message_history=history).response
    assert response.finish_reason == "stop"
    assert 32 <= response.usage.cache_read_tokens < response.usage.input_tokens
    assert response.usage.details["speculation_drafted"] >= response.usage.details["speculation_accepted"] > 0


def test_a_tool_is_called_and_its_result_reaches_the_model(ai, model):
    asked = []

    def code_word(door: Literal["front", "back"]) -> str:
        """The code word for a door."""
        asked.append(door)
        return "The code word is pelican."

    def settings(context):
        return {"tool_choice": "none" if asked else ["code_word"], "parallel_tool_calls": False}

    agent = ai.Agent(model, tools=[ai.Tool(code_word, strict=True)], model_settings=settings)
    assert "pelican" in agent.run_sync("What is the code word for the front door?").output
    assert len(asked) == 1


@pytest.mark.parametrize("kind", ["ToolOutput", "NativeOutput"])
def test_typed_output_is_enforced(ai, model, kind):
    from pydantic import BaseModel

    class Answer(BaseModel):
        city: Literal["Paris", "Rome"]

    agent = ai.Agent(model, output_type=getattr(ai, kind)(Answer), model_settings={"parallel_tool_calls": False})
    assert isinstance(agent.run_sync("What is the capital of France?").output, Answer)


def test_a_retry_is_shown_to_the_model(ai, model):
    agent, drafts = ai.Agent(model, model_settings={"max_tokens": 8}), []

    @agent.output_validator
    def insist(text):
        drafts.append(text)
        if len(drafts) == 1:
            raise ai.ModelRetry("Name its river instead.")
        return text

    first, second = (one.usage for one in agent.run_sync("Name a city.").all_messages() if one.kind == "response")
    assert second.input_tokens > first.input_tokens + first.output_tokens + 5


def test_what_cannot_be_served_is_refused(ai, model):
    with pytest.raises(stoker.RequestError, match="mirostat"):
        ai.Agent(model).run_sync("Hi", model_settings={"extra_body": {"mirostat": 2}})
    with pytest.raises(ai.UserError):
        ai.Agent(model).run_sync([ai.BinaryContent(b"RIFF", media_type="audio/wav")])
