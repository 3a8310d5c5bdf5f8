"""LoRA adapters as PEFT saves them, read and checked without torch. `model_executor.lora` runs them."""
