"""The KV pages: who holds them, what they cache, and what has been promised."""
