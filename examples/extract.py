"""Turn several sentences into objects at once. The requests are batched, and the class's schema is enforced."""

from dataclasses import dataclass

import stoker


@dataclass
class Place:
    city: str


sentences = ["It rained all week in Lisbon.", "Oslo opened a new library."]
questions = (f"{sentence}\nWhich city is this about? Answer in JSON." for sentence in sentences)
with stoker.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    for reply in model.map(questions, json_schema=Place, temperature=0, max_tokens=50):
        print(reply if isinstance(reply, stoker.ItemError) else reply.parsed)
