"""A request's choice of a LoRA adapter."""
