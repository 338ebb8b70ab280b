"""The texts for which `scripts/write_expected_scores.py` records expected values."""

from pathlib import Path

EXPECTED = Path(__file__).parent / "data" / "scores.json"

# Each case has a context and its continuations. It also says how much of the context keeps its own tokens.
CONTINUED = {
    "whole tokens": ("The capital of France is", [" Paris", " Paris, of course.", " Lyon"], "The capital of France is"),
    "a space ends the context": ("Two and two make ", ["four", "4", "five"], "Two and two make"),
    "a word spans the boundary": ("She opened the win", ["dow", "e bottle", " column"], "She opened the"),
    "no context": ("", ["Owls hunt at night."], ""),
}
QUESTION = "Which city is the capital of France? Answer with its name alone."
LABELS = ["Paris", "Paris.", "Paris, France", "London", "The capital of France is Paris."]
