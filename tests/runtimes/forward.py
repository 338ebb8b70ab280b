from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from stoker.runtimes.base import Span
from stoker.runtimes.loading import load_runtime
from tests.devices import DEVICE


def load(path, **options):
    defaults = {"runtime": "native", "device": DEVICE} if options.get("runtime", "native") == "native" else {}
    runtime = load_runtime(open_checkpoint(path), EngineOptions(**defaults | options))
    assert not defaults or "device" in options or runtime.capabilities.device.startswith(DEVICE)
    return runtime


def forward(runtime, tokens, state=None, start=0):
    """Returns the logits after every token."""
    state = state or runtime.new_state()
    assert runtime.reserve(state, start + len(tokens))
    return runtime.step([Span(state, tokens, len(tokens))]).copy()
