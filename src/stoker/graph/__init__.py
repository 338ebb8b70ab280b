"""A model's compute graph, as data that any backend can compile."""
