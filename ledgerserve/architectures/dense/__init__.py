"""Families whose layers all attend, and have no experts."""
