"""Features that only other frontends ask of the engine. Stoker's frontend does this work itself."""
