"""Changes the weights of a running worker: from a folder, from a trainer, and through sleep."""
