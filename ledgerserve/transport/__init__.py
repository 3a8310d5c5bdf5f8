"""Carries messages between our processes and nodes, and KV events to their subscribers."""
