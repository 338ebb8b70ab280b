"""The frontend's request type, and the checks that need no model."""
