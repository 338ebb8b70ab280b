"""What a speech model's graph function builds besides the decoder's graph."""

from typing import NamedTuple

from stoker.graph.graph import Graph
from stoker.graph.operations import Buffer, Floats
from stoker.models.families.whisper import WhisperConfig


class SpeechParts(NamedTuple):
    config: WhisperConfig
    position_embeds: Floats  # the decoder's, for the positions of its text
    # The encoder's sections are the two convolutions, and then the layers. Each takes the previous one's output.
    encoder: Graph
    encoder_outputs: list[Buffer]
