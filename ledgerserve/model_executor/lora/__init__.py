"""A worker's adapter slots, and the loader that attaches them to a model's matrices."""
