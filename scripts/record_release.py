"""Records what a release must keep. Run it from the repository's root, with the extras `test` and `pydantic-ai`.

python -m scripts.record_release interface   # adds today's public names to those of earlier releases
python -m scripts.record_release replies     # replaces the seeded replies, after a deliberate change of bits
python -m scripts.record_release messages    # replaces the wire's bytes, after a new message is added
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from tests.released import interface, messages, replies


def record_interface():
    lines = set(interface.RECORDED.read_text().splitlines()).union(*map(interface.describe, interface.PARTS))
    interface.RECORDED.write_text("".join(f"{line}\n" for line in sorted(lines)))


def record_replies(folder):
    results = {name: case(folder / name) for name, case in replies.CASES.items()}
    replies.RECORDED.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["STOKER_HOME"] = scratch
        if sys.argv[1:] == ["interface"]:
            record_interface()
        elif sys.argv[1:] == ["replies"]:
            record_replies(Path(scratch))
        elif sys.argv[1:] == ["messages"]:
            messages.RECORDED.write_text(json.dumps(messages.encode_all(), indent=1) + "\n")
        else:
            sys.exit(__doc__)
