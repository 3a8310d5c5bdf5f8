"""The real scheduler on a fake executor and clock."""
