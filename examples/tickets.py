"""Classify support tickets and extract their order numbers. The list could as well hold thousands."""

import msgspec

import stoker


class Ticket(msgspec.Struct):
    order: int


tickets = ["Order 4821: I was charged twice and want a refund.", "Order 1057: my parcel is lost, and delivery is late."]
with stoker.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    topics = model.map((f"Topic, in one word: {one}" for one in tickets), labels=["refund", "delivery"])
    replies = model.map((f"Give the order number as JSON. {one}" for one in tickets), json_schema=Ticket, temperature=0)
    for probabilities, reply in zip(topics, replies, strict=True):
        print(max(probabilities, key=probabilities.get), reply.parsed)
