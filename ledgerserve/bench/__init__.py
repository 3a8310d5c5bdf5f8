"""The load generator behind `ledgerserve bench`. It works against any OpenAI-compatible server, without torch."""
