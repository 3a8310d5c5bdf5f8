"""The HTTP server behind every port of ours that speaks HTTP."""
