"""The pipeline that turns a request into token ids, and the engine's outputs into frames."""
