"""Which weights a model serves, and how they are changed."""
