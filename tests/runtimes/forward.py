from stoker.models.reader import open_checkpoint
from stoker.options import EngineOptions
from stoker.runtimes.base import Span
from stoker.runtimes.loading import load_runtime


def load(path, **options):
    return load_runtime(open_checkpoint(path), EngineOptions(**{"runtime": "native"} | options))


def forward(runtime, tokens, state=None, start=0):
    """Returns the logits after every token."""
    state = state or runtime.new_state()
    assert runtime.reserve(state, start + len(tokens))
    return runtime.step([Span(state, tokens, len(tokens))]).copy()
