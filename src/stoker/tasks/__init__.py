"""Tasks that are built on the generation pipeline: session turns, fill-in-the-middle and pooling."""
