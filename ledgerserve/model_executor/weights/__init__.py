"""Reads a checkpoint's tensors, and hands each rank's slices of them to a back end."""
