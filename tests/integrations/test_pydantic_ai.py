import asyncio
from typing import Literal

import pytest

import stoker
from tests.extras import need
from tests.images.samples import image, noise, saved, user_message
from tests.runtimes.native.families.vision import write_smolvlm
from tests.servers import wait_until, write_long_model

GREEDY = {"temperature": 0, "max_tokens": 60}
THINKING = (
    "{% for m in messages %}{{ m.role }}: {{ m.reasoning_content or '' }}{{ m.content }}\n{% endfor %}"
    "{{ 'assistant: ' + ('<think>\n' if enable_thinking else '') }}"
)


@pytest.fixture(scope="module")
def ai():
    need("pydantic_ai", "pydantic-ai")
    import pydantic_ai

    return pydantic_ai


@pytest.fixture(scope="module")
def adapt(ai):
    from stoker.pydantic_ai import StokerModel

    return lambda loaded: StokerModel(loaded, settings=GREEDY)


@pytest.fixture(scope="module")
def model(adapt, small_model_path):
    with stoker.load(small_model_path, speculate="lookup") as loaded:
        yield adapt(loaded)


@pytest.fixture(scope="module")
def thinker(ai, tmp_path_factory):
    folder = write_long_model(tmp_path_factory.mktemp("models") / "thinker")
    (folder / "chat_template.jinja").write_text(THINKING)
    with stoker.load(folder, threads=1) as loaded:
        yield loaded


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
    def retry_once(text):
        drafts.append(text)
        if len(drafts) == 1:
            raise ai.ModelRetry("Name its river instead.")
        return text

    first, second = (one.usage for one in agent.run_sync("Name a city.").all_messages() if one.kind == "response")
    assert second.input_tokens > first.input_tokens + first.output_tokens + 5


def test_unsupported_settings_and_content_are_refused(ai, model):
    with pytest.raises(ai.ModelRequestRejectedError, match="mirostat"):
        ai.Agent(model).run_sync("Hi", model_settings={"extra_body": {"mirostat": 2}})
    with pytest.raises(ai.UserError):
        ai.Agent(model).run_sync([ai.BinaryContent(b"RIFF", media_type="audio/wav")])


def test_a_fallback_model_takes_over_on_a_long_prompt_or_a_closed_engine(ai, adapt, thinker, tmp_path):
    from pydantic_ai.models.fallback import FallbackModel

    async def stream(agent, prompt):
        async with agent.run_stream(prompt) as run:
            await run.get_output()
            return run.response

    (folder := write_long_model(tmp_path / "short")).joinpath("chat_template.jinja").write_text(THINKING)
    with stoker.load(folder, threads=1, context=64) as short:
        agent = ai.Agent(
            FallbackModel(adapt(short), adapt(thinker)), model_settings={"extra_body": {"choice": ["Yes"]}}
        )
        assert adapt(short).context_window == 64
        with pytest.raises(ai.ModelContextWindowExceededError):
            ai.Agent(adapt(short)).run_sync("a" * 99)
        assert agent.run_sync("Hi").response.model_name == "short"
        assert agent.run_sync("a" * 99).response.model_name == "thinker"
        assert asyncio.run(stream(agent, "a" * 99)).model_name == "thinker"
    assert agent.run_sync("Hi").response.model_name == "thinker"


def test_reasoning_is_a_part_of_its_own_and_goes_back_to_the_model(ai, adapt, thinker):
    letters = {str(token): 50 for token in range(67, 93)}
    settings = {"logit_bias": letters, "extra_body": {"choice": ["Yes"], "thinking_budget": 12}}
    agent = ai.Agent(adapt(thinker), model_settings=settings)
    plain, thought = (agent.run_sync("Hi", model_settings={"thinking": switch}) for switch in (False, True))
    assert (plain.output, plain.response.thinking, thought.output) == ("Yes", None, "Yes")
    assert len(thought.response.thinking.strip()) == 12
    after_plain, after_thought = (
        agent.run_sync("Why?", message_history=run.all_messages()).response.usage for run in (plain, thought)
    )
    assert after_thought.input_tokens >= after_plain.input_tokens + 12


@pytest.mark.parametrize("way", ["cancel", "leave", "timeout"])
def test_an_abandoned_reply_stops_generating(ai, adapt, thinker, way):
    agent = ai.Agent(adapt(thinker), model_settings={"max_tokens": 60_000, "extra_body": {"regex": "[a-z]{50000}"}})

    async def abandon():
        if way == "timeout":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(agent.run("Hi"), 0.2)
            return
        async with agent.run_stream("Hi") as run:
            async for _ in run.stream_text(debounce_by=None):
                if way == "leave":
                    break
                await run.cancel()
            assert run.response.usage.output_tokens < 50_000

    engine = thinker._pipeline.engine
    before = engine.state(60).computed_tokens
    asyncio.run(abandon())
    wait_until(lambda: not any(engine.state(60).running.values()))
    assert engine.state(60).computed_tokens - before < 50_000


def test_an_image_reaches_the_model(ai, adapt, tmp_path):
    write_smolvlm(tmp_path)
    with stoker.load(tmp_path, threads=1) as vision_model:
        png, settings = saved(noise()), {"temperature": 0, "max_tokens": 20, "regex": "[a-z]{12}"}
        expected = vision_model.chat(user_message(image(png), "What?"), **settings).result()
        agent = ai.Agent(adapt(vision_model), model_settings={"extra_body": settings})
        response = agent.run_sync([ai.BinaryContent(png, media_type="image/png"), "What?"]).response
    assert (response.text, response.usage.input_tokens) == (expected.text, expected.usage.prompt_tokens)
