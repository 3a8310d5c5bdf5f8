"""Starts, wires and watches the processes."""
