"""OpenAI's dialect: chat completions, legacy completions, Responses and the model list."""
