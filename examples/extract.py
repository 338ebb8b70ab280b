"""Turn several sentences into JSON at once. The requests are batched, and the schema is enforced."""

import asyncio
import json

import stoker

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}


async def city_in(model: stoker.Model, sentence: str) -> str:
    question = [{"role": "user", "content": f"{sentence}\nWhich city is this about? Answer in JSON."}]
    reply = await model.chat(question, json_schema=SCHEMA, temperature=0)
    return json.loads(reply.text)["city"]


async def main() -> None:
    sentences = ["It rained all week in Lisbon.", "Oslo opened a new library."]
    with stoker.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        print(await asyncio.gather(*(city_in(model, sentence) for sentence in sentences)))


asyncio.run(main())
