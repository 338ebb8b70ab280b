"""Stream a reply, then ask again to see the prompt come from the cache."""

import stoker

messages = [{"role": "user", "content": "Why do owls hunt at night?"}]

with stoker.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    for piece in model.chat(messages, max_tokens=40, temperature=0).strings():
        print(piece, end="", flush=True)
    usage = model.chat(messages, max_tokens=1).result().usage
    print(f"\nThe second time, {usage.cached_tokens} of {usage.prompt_tokens} prompt tokens were cached.")
