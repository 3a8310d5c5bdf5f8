"""The messages that cross a boundary, the errors and the version."""
