"""On PYTHONPATH, this makes a server's model write the replies in the folder $SCRIPT, and record each request.

A logit processor forces the tokens, so the template, the prefix cache and the parsers all do their real work.
"""

import json
import os
import sys
from pathlib import Path

COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")


def force(logits, _prompt, output, params):
    logits[:] = float("-inf")
    logits[params["ids"][len(output)]] = 0
    return logits


def title_or_summary(chat):
    """Answers a request for a title or a summary. Only Claude Code's has tools, and it asks for a tag."""
    if not chat.tools:
        return "Some notes."
    return "<summary>Some notes.</summary>" if "<summary>" in str(chat.messages[-1]["content"]) else None


if "serve" in sys.orig_argv:
    from msgspec.structs import replace

    from stoker.generation.pipeline import Pipeline
    from stoker.request_warnings import collect_warnings

    folder = Path(os.environ["SCRIPT"])
    unscripted = Pipeline.submit

    def submit(self, request, *, transform=None, **options):
        chat, processor = request.prompt, self.input_processor
        fixed_reply = title_or_summary(chat)
        file = None if fixed_reply else min(folder.glob("*.reply"))
        ids = processor.tokenizer.encode((fixed_reply or file.read_text()) + "</s>")
        opening = replace(chat, messages=[chat.messages[0], {"role": "user", "content": "?"}])
        with collect_warnings():
            line = {
                "is_title_or_summary": bool(fixed_reply),
                "prompt": processor.render(chat),
                "system_tokens": processor.count(opening),
            }

        def record(frame):
            if frame.last:
                line.update({name: getattr(frame.usage, name) for name in COUNTS})
                line["warnings"] = [warning.code for warning in frame.warnings]
                with (folder / "requests.jsonl").open("a") as requests:
                    print(json.dumps(line), file=requests)
            return transform(frame) if transform else frame

        request = replace(request, extra_outputs={"custom_logit_processor": "force", "custom_params": {"ids": ids}})
        completion = unscripted(self, request, transform=record, **options)
        if file:  # A refused request does not use up a reply.
            file.unlink()
        return completion

    Pipeline.submit = submit
