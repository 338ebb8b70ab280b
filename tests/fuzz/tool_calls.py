"""Any reply parses, and gives the same reasoning, content and calls however it is chunked. A call that the model
ended has an object as its arguments, or else is reported as invalid.

An input's first two bytes pick a format and the parser's settings. The rest is the reply.
"""

import json
import random
import re
from contextlib import suppress

from msgspec.structs import replace

from stoker.text.cursor import CONTROL
from stoker.text.parser import ReplyParser
from tests.fuzz.target import Target
from tests.text.families import ADD, OWN, PUT, QUESTION, exchange, family, past_call, tool

TOOLS = [ADD, PUT, tool("put it", True, at={"type": ["string", "array"], "pattern": "a"}, on={"type": "boolean"})]
_CALLS = [past_call("put it", {"at": ['"', {"b": None}], "on": True}), past_call("put", {"text": "é\n<"})]
_SETTINGS = [
    {"start": start, "continued": continued, "constrained": constrained}
    for start in ("before", "inside", "after")
    for continued in (False, True)
    for constrained in (False, True)
]


def parse(config, text, chunk_size, cut=False):
    """Returns the events, with those that continue another joined to it."""
    parser, events = ReplyParser(config), []
    controls = b"|".join(re.escape(control.encode()) for control in sorted(config.controls)) or b"(?!)"
    for index, piece in enumerate(re.split(b"(%s)" % controls, text)):
        if index % 2:
            events += parser.feed_control(piece)
            continue
        while piece:
            size = chunk_size()
            events += parser.feed(piece[:size])
            piece = piece[size:]
    joined = []
    for event in (*events, *parser.finish(cut=cut)):
        if joined and joined[-1].kind == event.kind != "call":
            joined[-1] = joined[-1]._replace(data=joined[-1].data + event.data)
        elif event.data or event.kind in ("call", "invalid"):
            joined.append(event)
    return joined


def is_object(arguments):
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(arguments.decode(errors="replace")), dict)
    return False


def reply(folder):
    configs, seeds, words = [], [], {b'"name"', b'"arguments"', b"null", b"None", b"\\ud800", b'\\"', b"\n\n", CONTROL}
    words |= {b"'", b"\\'", b"\\d", b",}", b"`", b"put", b"text"}
    for name in OWN:
        for controls in (False, True):
            one = family(name, controls)
            config = one.prompt(tools=TOOLS)[1].parser_config
            words |= {
                marker.encode() for fmt in (config.calls, config.reasoning) if fmt for marker in fmt.markers() if marker
            }
            written = family("hermes" if name == "smollm2" else name)
            for calls in (_CALLS[:1], _CALLS if config.calls.parallel else _CALLS[1:]):
                history = [*QUESTION, *exchange(*calls, reasoning_content="Hm.")]
                text = written.render(history, tools=TOOLS).partition("<|turn|>assistant\n")[2].partition("</s>")[0]
                seeds.append(bytes([len(configs), 0]) + text.encode())
            configs.append(config)

    def check(data):
        (choice, settings), text = data[:2].ljust(2, b"\0"), data[2:]
        config = replace(configs[choice % len(configs)], **_SETTINGS[settings % len(_SETTINGS)])
        cut, sizes = settings >= 128, random.Random(data)
        whole = parse(config, text, lambda: len(text), cut)
        assert parse(config, text, lambda: 1, cut) == whole
        assert parse(config, text, lambda: sizes.randint(1, 12), cut) == whole
        for before, event in zip([None, *whole], whole, strict=False):
            assert event.kind != "arguments" or (before and before.kind == "call")
            assert event.kind != "call" or event.data
        for event, after in zip(whole, [*whole[1:], None], strict=False):
            if event.kind == "arguments" and (after or not cut):
                assert is_object(event.data) != bool(after and after.kind == "invalid")

    return Target(check, seeds, sorted(words))
