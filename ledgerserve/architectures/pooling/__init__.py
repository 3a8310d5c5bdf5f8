"""Models that make one vector of a whole input: embedders, and sequence classifiers such as cross-encoders."""
