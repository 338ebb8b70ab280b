"""OpenAI's dialect: chat completions, legacy completions, the model list and errors."""
