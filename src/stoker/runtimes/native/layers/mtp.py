"""An MTP head that is one more layer, whose input at each position is the token and the previous hidden state."""

from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.runtimes.native.layers.builder import ModelBuilder


class MTPModules(NamedTuple):
    token_norm: str
    state_norm: str
    projection: str  # from both of those to the layer's input
    final_norm: str


def add_mtp_head(
    model: ModelBuilder[Any],
    normed: int,
    modules: MTPModules,
    store_kv: Callable[[int], object],
    add_layer: Callable[[int], int],
) -> None:
    """Every step stores the layer's keys and values, from the model's hidden states `normed`.

    The whole layer runs only to draft, and then takes its own hidden states as input. Its attention must begin at
    position 1, since no state precedes position 0.
    """
    graph, hidden = model.graph, model.config.hidden_size
    log = graph.row_log(hidden)

    def layer_input(states: int | None) -> int:
        token = model.norm(model.embedding(), modules.token_norm)
        state = model.norm(graph.previous_rows(log, states), modules.state_norm)
        joined = graph.concat([(token, 0, hidden), (state, 0, hidden)])
        return model.linear(joined, modules.projection, hidden, 2 * hidden)

    store_kv(layer_input(normed))
    graph.log_rows(log, normed)

    model.begin_section()
    normed = model.norm(add_layer(layer_input(None)), modules.final_norm)
    graph.log_rows(log, normed)
    model.mtp_logits = model.logits(normed)
