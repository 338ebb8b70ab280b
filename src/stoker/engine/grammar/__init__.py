"""Structured output and thinking budgets. Only this part of the engine knows the text of tokens."""
