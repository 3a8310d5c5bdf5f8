"""The LoRA adapters that a model has: their names, and the copies that workers load."""
