"""From a request to a prompt, through the engine, to frames; and the library's `Model` and `Completion`."""
