"""Requests for vectors: embeddings, and the outputs of classifiers."""
