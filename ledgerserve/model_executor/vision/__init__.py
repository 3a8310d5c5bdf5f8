"""The vision tower on a worker, and what images change in the model's batches."""
