"""Batches, through OpenAI's client."""

import json

from openai.types import Batch

from tests.servers import COMPLETIONS, wait_until

QUICK = {"prompt": "a", "max_tokens": 2, "temperature": 0}
ENDLESS = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True}


def request_lines(bodies, url=COMPLETIONS):
    lines = ({"custom_id": f"r{index}", "method": "POST", "url": url, "body": one} for index, one in enumerate(bodies))
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


def upload(clients, content=b"x", **options):
    return clients.client.files.create(file=("in.jsonl", content), purpose="batch", **options)


def start(clients, bodies, url=COMPLETIONS, **options):
    file = upload(clients, bodies if isinstance(bodies, bytes) else request_lines(bodies, url))
    return clients.client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h", **options)


def wait(clients, batch, condition=lambda batch: batch.status not in ("in_progress", "cancelling")):
    """The client does not validate what it reads, so this does."""

    def current():
        found = Batch.model_validate(clients.http.get(f"/v1/batches/{batch.id}").json(), strict=True)
        return condition(found) and found

    return wait_until(current)


def results(clients, file_id):
    return [json.loads(line) for line in clients.client.files.content(file_id).content.splitlines()]
