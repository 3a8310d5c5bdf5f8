"""Implementations of the operations that models are written in. `base` is the contract."""
