"""A pydantic-ai agent with typed output. It needs the extra `pydantic-ai`."""

from typing import Literal

from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput

import stoker
from stoker.pydantic_ai import StokerModel


class Review(BaseModel):
    mood: Literal["happy", "angry"]


with stoker.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    agent = Agent(StokerModel(model, settings={"temperature": 0}), output_type=NativeOutput(Review))
    print(repr(agent.run_sync("What a wonderful day, I am so happy!").output))
