"""Moves KV out of the pools and back: the host tier, the disk tier, and disaggregation."""
