"""Families whose layers all attend, and have experts."""
