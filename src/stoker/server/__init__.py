"""The HTTP server: routes, loaded models and the process that runs them."""
