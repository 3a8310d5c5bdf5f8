"""The pages and states: who holds them, what they cache, and what has been promised."""
