"""Sends a prompt's KV from a prefill server to a decode server."""
