"""An LLM inference server that never promises memory it cannot deliver."""
