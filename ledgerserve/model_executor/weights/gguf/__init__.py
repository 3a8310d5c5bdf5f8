"""The weights in GGUF files."""
