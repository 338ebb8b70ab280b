"""The verbs of the `stoker` command."""
