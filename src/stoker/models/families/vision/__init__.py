"""The configs of the vision encoders. A family's record lists them under `multimodal`."""
