"""The vision encoders' graphs. Each returns the function that runs its sections for one tile."""
