"""What a GGUF file says: its model's config, its tokenizer, and where each of its tensors is."""
